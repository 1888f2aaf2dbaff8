"""`proves:`, which says what a server must show for a layer's settings to count."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from harness.documents import OneOrMany, Schema, key_error, typed

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _read_paths(written: Any) -> Any:
    """Return the values under dotted paths, from those or from nested mappings."""
    if not isinstance(written, dict):
        return written
    values = {}
    for key, value in written.items():
        if not all(part.isidentifier() for part in key.split(".")):
            raise key_error(key, f"'{key}' is not a path, such as cache_config.block_size.")
        if value is None:
            raise key_error(key, f"'{key}' has no value. Write `name: value` with a space.")
        if isinstance(value, dict):
            for path, inner in _read_paths(value).items():
                values[f"{key}.{path}"] = inner
        else:
            values[key] = typed(value)
    return values


class Proofs(Schema):
    """What a running server must show. Every entry must hold."""

    log: OneOrMany[Text] = Field([], description="Text that the server's log must contain.")
    counter: OneOrMany[Text] = Field([], description="A counter of /metrics that must be above 0.")
    config: Annotated[dict[str, Any], BeforeValidator(_read_paths)] = Field(
        {}, description="Values in each worker's effective config, such as cache_config.block_size: 128."
    )
    uses: OneOrMany[Text] = Field([], description="A class that each worker's model must be built with.")

    @model_validator(mode="after")
    def _proves_something(self) -> "Proofs":
        if not (self.log or self.counter or self.config or self.uses):
            raise ValueError("give at least one of `log`, `counter`, `config` and `uses`.")
        return self
