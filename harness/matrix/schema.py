"""A matrix file as it is written."""

import sys
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from harness.documents import Lowered, Named, OneOrMany, Scalar, Schema, Word, key_error
from harness.errors import suggestion
from harness.matrix.case import TIERS, Backend
from harness.matrix.models import Model
from harness.matrix.settings import Limited

ALL = sys.maxsize
_STRENGTHS = {"none": 0, "each": 1, "pairwise": 2, "all": ALL}


def _read_strength(written: Any) -> int:
    word = str(written).strip().lower()
    if word.isdecimal() and len(word) < 4 and int(word) > 0:
        return int(word)
    if word not in _STRENGTHS:
        raise ValueError(f"'{written}' is neither a cover nor a number. {suggestion(word, _STRENGTHS)}")
    return _STRENGTHS[word]


Strength = Annotated[
    int,
    BeforeValidator(_read_strength, json_schema_input_type=Literal["none", "each", "pairwise", "all"] | int),
]


class Cover(Schema):
    """How many axes' values must meet, for each tier. A tier left out runs nothing."""

    pr: Strength | None = None
    nightly: Strength | None = None
    weekly: Strength | None = None


def _for_every_tier(written: Any) -> Any:
    return dict.fromkeys(TIERS, written) if isinstance(written, str) else written


def _read_axis(written: Any) -> Any:
    """Return a mapping of labels to settings, from that, a list of labels or a single label."""
    if isinstance(written, dict):
        return written
    values: dict[str, Any] = {}
    for item in written if isinstance(written, list) else [written]:
        if not isinstance(item, str | dict):
            raise ValueError("expected one value or a list of values, none of them empty.")
        entries = item if isinstance(item, dict) else {item: None}
        for label, settings in entries.items():
            if label in values:
                raise key_error(label, f"'{label}' is listed twice. Keep one of them.")
            values[label] = settings
    return values


Label = str | int
Axis = Annotated[
    Named[Limited],
    BeforeValidator(_read_axis, json_schema_input_type=Label | list[Label] | dict[str, Limited | None]),
]
Entry = Named[OneOrMany[Scalar]]


class MatrixFile(Limited):
    backend: Annotated[Backend, Lowered]
    name: Word = Field("", description="Appended to this matrix's case IDs.")
    axes: Named[Axis] = Field(description="model, parallel, graph, sleep, nz, launcher, and any of your own.")
    cover: Annotated[Cover, BeforeValidator(_for_every_tier, json_schema_input_type=Cover | Label)] = Field(
        default_factory=lambda: Cover(pr=1, nightly=2, weekly=3)
    )
    exclude: OneOrMany[Entry] = Field([], description="Combinations to leave out, each with a `why`.")
    include: OneOrMany[Entry] = Field([], description="Combinations that run whatever the cover picks.")
    models: Named[Model] = Field({}, description="Models for this matrix alone.")

    @model_validator(mode="after")
    def _has_models(self) -> "MatrixFile":
        if "model" not in self.axes:
            raise key_error("axes", "the `model` axis is required, as in `model: [qwen3-8b]`.")
        return self
