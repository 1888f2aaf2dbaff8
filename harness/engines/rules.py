"""Rules: why a combination of axis values does not run."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from harness.matrix.models import Model
from harness.matrix.parallel import Parallel


class Kind(enum.Enum):
    """The ways in which a combination can be excluded."""

    INVALID = enum.auto()  # could not work anywhere, so an `include` of it is an error
    UNSUPPORTED = enum.auto()  # this release, chip or host cannot run it
    DUPLICATE = enum.auto()  # the same as another combination
    EXPECTED_ERROR = enum.auto()  # the engine must refuse it, and one case checks that it does


@dataclass(frozen=True)
class Exclusion:
    """A rule's answer: why a combination is left out. `plan` shows the reason."""

    kind: Kind
    reason: str
    # For DUPLICATE: the labels that give the original, as {"nz": 0}. If the matrix lacks it, this one runs.
    duplicate_of: Mapping[str, str | int] = field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    """One constraint on combinations. ``check`` returns an Exclusion, or None to allow one.

    It is called with one argument for each of ``reads``.
    A read is a built-in axis ("model" gives a Model, "parallel" a Parallel, the others a label, or
    `case.DEFAULTS` when the matrix has no such axis) or a path to a setting, such as ("serve", "dtype"),
    which gives None when unset. The planner asks once for each combination of what is read, not
    for each case, which is what keeps large matrices quick.
    """

    reads: tuple[str | tuple[str, ...], ...]
    check: Callable[..., Exclusion | None]


def _model_fits_layout(model: Model, parallel: Parallel) -> Exclusion | None:
    if parallel.ep and model.experts == 0:
        return Exclusion(Kind.INVALID, "EP needs a mixture-of-experts model")
    if parallel.ep and parallel.dp * parallel.tp == 1:
        return Exclusion(Kind.INVALID, "EP needs DP or TP above 1 to spread the experts over")
    if model.heads and model.heads % parallel.tp:
        return Exclusion(Kind.INVALID, f"{model.heads} attention heads do not divide by TP {parallel.tp}")
    if model.layers and model.layers < parallel.pp:
        return Exclusion(Kind.INVALID, f"{model.layers} layers do not fill {parallel.pp} pipeline stages")
    return None


# What vLLM itself demands, on any hardware.
VLLM_RULES = (Rule(("model", "parallel"), _model_fits_layout),)
