"""An accuracy task as a model names it."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue, StringConstraints, model_validator

from harness.documents import Schema, typed

DEFAULT_DROP = 0.03

Options = Annotated[dict[str, JsonValue], BeforeValidator(typed)]
Share = Annotated[float, Field(ge=0, le=1)]


class Published(Schema):
    """Scores that someone else measured with the same settings. They gate until a baseline is recorded."""

    scores: dict[str, Share] = Field(min_length=1, description="By lm-eval's key, such as 'acc,none'.")
    source: str = Field(description="Where they were published, and on which hardware.")
    items: int | None = Field(None, gt=0, description="How many items they were measured on.")


class Task(Schema):
    """An lm-eval task or group, and how to judge its scores."""

    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] = Field(
        description="An lm-eval task or group."
    )
    include_path: str | None = Field(None, description="A folder of your own task files.")
    dataset_path: str | None = Field(None, description="A folder or hub id in place of the task's data.")

    # What the model is asked. The names are lm-eval's.
    num_fewshot: int | None = Field(None, ge=0)
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = True
    system_instruction: str | None = None
    chat_template_kwargs: Options = Field({}, description="Such as {enable_thinking: false}.")
    gen_kwargs: Options = Field({}, description="Such as {max_gen_toks: 512}.")
    limit: int | None = Field(None, gt=0, description="Only the first items of each task.")
    add_bos_token: bool | None = Field(
        None, description="Let the tokenizer add its BOS token. Default: as the baseline did, or else true."
    )
    think_end_token: str | None = Field(
        None, min_length=1, description="Grade only the text after this, such as '</think>'."
    )
    repeats: int = Field(1, gt=0, le=1024, description="Samples of each item. Its score is their mean.")
    confirm_run_unsafe_code: bool = Field(False, description="Let the task run code that the model wrote.")

    # How the answers are judged.
    drop: float = Field(DEFAULT_DROP, gt=0, lt=1, description="The loss of score that the gate should see.")
    tolerance: float = Field(
        0.03, ge=0, lt=1, description="The relative loss allowed in metrics that are not per-item means."
    )
    published: Published | None = None
    required: bool = Field(True, description="If false, the task is skipped until it has a baseline.")
    concurrency: int = Field(64, gt=0, le=1024, description="Requests in flight.")

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, written: Any) -> Any:
        return {"name": written} if isinstance(written, str) else written

    @property
    def settings(self) -> dict[str, Any]:
        """Return the settings that change the requests and are not at their default, for a baseline's key."""
        asked = {"num_fewshot", "apply_chat_template", "system_instruction", "gen_kwargs", "limit"}
        asked |= {"think_end_token", "repeats"}
        if self.apply_chat_template:
            asked |= {"fewshot_as_multiturn", "chat_template_kwargs"}
        return self.model_dump(include=asked, exclude_defaults=True)
