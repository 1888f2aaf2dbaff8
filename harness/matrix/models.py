"""What the catalog says about a model."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from harness.documents import Lowered, Named, OneOrMany, Schema, Word
from harness.matrix.settings import Limited
from harness.matrix.tasks import Task


class Model(Limited):
    """A fact left out is unknown, and rules out no combination."""

    like: str = Field("", description="A model declared earlier, which gives all that this entry leaves out.")
    source: str = Field("", description="A hub id, or a folder (relative to the file that names it).")
    generated: Word | None = Field(None, description="In place of a source: a tiny random architecture.")
    family: Word = Field("", description="The first half of keywords such as deepseek_ep.")
    model_type: Word | None = Field(None, description="As in the model's config.json.")
    heads: int | None = Field(None, gt=0, description="Attention heads.")
    layers: int | None = Field(None, gt=0)
    experts: int | None = Field(None, ge=0, description="Routed experts; 0 for a dense model.")
    mla: bool = Field(False, description="Multi-head latent attention.")
    weights_gib: float | None = Field(None, gt=0, description="The size of the checkpoint.")
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], Lowered] = "bfloat16"
    quantization: Word | None = Field(None, description="A ModelSlim scheme, such as w8a8 or w4a8.")
    noise_ceiling: float | None = Field(None, gt=0, description="The most logprob noise that is believed.")
    tasks: OneOrMany[Task] = []

    @model_validator(mode="after")
    def _has_weights(self) -> "Model":
        if self.source and self.generated:
            raise ValueError("give `source` or `generated`, not both.")
        if not (self.source or self.generated or self.like):
            raise ValueError(
                "give `source`: a hub id or a folder. To change a known model, name it in `like`."
            )
        return self


class Catalog(Schema):
    models: Named[Model] = {}


def facts_from_config(config: dict[str, Any]) -> dict[str, Any]:
    """The facts that a checkpoint's own config.json states."""
    experts = (config.get(key) for key in ("n_routed_experts", "num_experts", "num_local_experts"))
    # Left to choose, vLLM keeps float16 and runs any other checkpoint in bfloat16.
    is_float16 = (config.get("dtype") or config.get("torch_dtype")) == "float16"
    return {
        **({"dtype": "float16"} if is_float16 else {}),
        "model_type": config.get("model_type"),
        "heads": config.get("num_attention_heads") or config.get("n_head"),
        "layers": config.get("num_hidden_layers") or config.get("n_layer"),
        "experts": next(filter(None, experts), None),
        "mla": bool(config.get("kv_lora_rank")),
    }
