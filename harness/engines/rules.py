"""Rules: why a combination of axis values does not run."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from harness.matrix.models import Model
from harness.matrix.parallel import EXTERNAL_DP, Parallel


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

    A pair is excluded if either of its roles is. With ``scope`` "pair", only pairs are asked about.
    With "case", a pair is asked about once, with its whole layout and the decoder's settings.
    """

    reads: tuple[str | tuple[str, ...], ...]
    check: Callable[..., Exclusion | None]
    scope: Literal["server", "pair", "case"] = "server"


def _model_fits_layout(model: Model, parallel: Parallel) -> Exclusion | None:
    if parallel.ep and model.experts == 0:
        return Exclusion(Kind.INVALID, "EP needs a mixture-of-experts model")
    if parallel.ep and parallel.dp * parallel.tp * parallel.pcp == 1:
        return Exclusion(Kind.INVALID, "EP needs DP or TP above 1 to spread the experts over")
    if model.heads and model.heads % parallel.tp:
        return Exclusion(Kind.INVALID, f"{model.heads} attention heads do not divide by TP {parallel.tp}")
    if model.layers and model.layers < parallel.pp:
        return Exclusion(Kind.INVALID, f"{model.layers} layers do not fill {parallel.pp} pipeline stages")
    return None


def _launcher_takes_layout(launcher: str, parallel: Parallel) -> Exclusion | None:
    # From 0.17, vllm-ascend hangs even earlier: it lacks the fix in vLLM's pull request 33701.
    if launcher == "external" and parallel.pp > 1:
        return Exclusion(Kind.UNSUPPORTED, "vLLM's external launcher crashes on prompt logprobs under PP")
    return None


def _pair_can_serve(launcher: str, sleep: int) -> Exclusion | None:
    if launcher != "serve":
        return Exclusion(Kind.INVALID, "a prefiller and a decoder need `vllm serve`")
    if sleep:
        return Exclusion(Kind.INVALID, "sleep frees the KV cache that a pair's connector has registered")
    return None


def _external_dp_has_experts(model: Model, parallel: Parallel, external: bool | None) -> Exclusion | None:
    if external and parallel.dp > 1 and model.experts == 0:
        reason = "external DP needs a mixture-of-experts model; for two dense decoders, write 2d_tp1"
        return Exclusion(Kind.INVALID, reason)
    return None


def _external_dp_has_relay(parallel: Parallel, external: bool | None) -> Exclusion | None:
    if external and parallel.dp > 1 and not parallel.roles:
        return Exclusion(Kind.INVALID, "external DP needs a layout with a prefiller and a decoder")
    return None


_EXTERNAL_DP = ("serve", EXTERNAL_DP)

# What vLLM itself demands, on any hardware.
VLLM_RULES = (
    Rule(("model", "parallel"), _model_fits_layout),
    Rule(("launcher", "parallel"), _launcher_takes_layout),
    Rule(("launcher", "sleep"), _pair_can_serve, "pair"),
    Rule(("model", "parallel", _EXTERNAL_DP), _external_dp_has_experts, "pair"),
    Rule(("parallel", _EXTERNAL_DP), _external_dp_has_relay, "case"),
)
