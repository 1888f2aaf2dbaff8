"""What the catalog says about a model."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from harness.documents import Lowered, Named, OneOrMany, Schema, Word
from harness.matrix.settings import Limited
from harness.matrix.tasks import Task


class Model(Limited):
    """One model of a catalog. A fact left out is unknown, and rules out no combination."""

    like: str = Field("", description="A model declared earlier, which gives all that this entry leaves out.")
    source: str = Field("", description="A hub id, or a folder (relative to the file that names it).")
    generated: Word | None = Field(None, description="In place of a source: a tiny random architecture.")
    family: Word = Field("", description="The first half of keywords such as deepseek_ep.")
    model_type: Word | None = Field(None, description="As in the model's config.json.")
    heads: int | None = Field(None, gt=0, description="Attention heads.")
    layers: int | None = Field(None, gt=0)
    experts: int | None = Field(None, ge=0, description="Routed experts; 0 for a dense model.")
    mla: bool = Field(False, description="Multi-head latent attention.")
    hybrid: bool = Field(False, description="Linear or sliding-window attention beside full attention.")
    images: bool = Field(False, description="It reads images.")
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
    """A models.yaml file."""

    models: Named[Model] = {}


def facts_from_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the facts that a checkpoint's own config.json states."""
    text = config.get("text_config")  # where a multimodal model describes its language model
    shape = text if isinstance(text, dict) else config
    facts = {
        "model_type": config.get("model_type"),
        "heads": _count(shape, "num_attention_heads", "n_head"),
        "layers": _count(shape, "num_hidden_layers", "n_layer"),
        # The keys that vLLM reads, in transformers_utils/model_arch_config_convertor.py.
        "experts": _count(shape, "num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts"),
        "mla": bool(shape.get("kv_lora_rank")),
        "hybrid": _is_hybrid(shape),
        "images": bool(config.get("vision_config")),
    }
    if facts["heads"] and not facts["experts"] and not _mentions_experts(config):
        facts["experts"] = 0
    # Left to choose, vLLM keeps float16 and runs any other checkpoint in bfloat16.
    if (config.get("dtype") or config.get("torch_dtype")) == "float16":
        facts["dtype"] = "float16"
    return facts


def _is_hybrid(shape: dict[str, Any]) -> bool:
    kinds = shape.get("layer_types")
    if isinstance(kinds, list):
        return len(set(map(str, kinds))) > 1
    return bool(shape.get("full_attention_interval"))  # Qwen3-Next's config has only this


def _count(config: dict[str, Any], *keys: str) -> int | None:
    """Return the first whole number above 0 under these keys."""
    for key in keys:
        value = config.get(key)
        if isinstance(value, int) and value > 0:
            return value
    return None


def _mentions_experts(value: Any) -> bool:
    """Return whether any name in a config speaks of experts. Their count may be under an unknown key."""
    if isinstance(value, list):
        return any(map(_mentions_experts, value))
    if isinstance(value, dict):
        used = {key: item for key, item in value.items() if item}
        return _mentions_experts([*used, *used.values()])
    return isinstance(value, str) and bool(re.search("expert|moe|mixtral", value, re.IGNORECASE))
