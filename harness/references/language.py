"""What any trained language model can do: a test that owes nothing to the engine."""

import math
from dataclasses import dataclass

from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.errors import require
from harness.references.cache import checkpoint_bytes

_PASSAGE = (
    "The village stands at the foot of a hill, about two hours from the nearest city. Most of the people "
    "who live there are farmers. In the spring they plant rice and beans, and in the autumn they take the "
    "harvest to the market by the river."
)

# Bits for each character, which compare across tokenizers. See benchmarks/noise for what models score.
_MOST_BITS = 2.0
_MOST_BITS_IN_COPY = 0.5

_SMALLEST_TRAINED_BYTES = 10**8  # smaller checkpoints are made for tests


@dataclass(frozen=True)
class Surprise:
    """How unlikely a model finds the passage, in bits for each character."""

    first: float
    copy: float  # when it is repeated

    @property
    def is_trained(self) -> bool:
        return self.first <= _MOST_BITS and self.copy <= _MOST_BITS_IN_COPY


def measure_surprise(workloads: Workloads) -> Surprise | None:
    """Return the model's figures, or None if its context cannot hold the passage twice."""
    client = workloads.client
    once = client.tokenize(_PASSAGE)
    twice = client.tokenize(f"{_PASSAGE}\n\n{_PASSAGE}")
    if len(twice) >= workloads.limits.max_model_len:
        return None
    [logprobs] = client.prompt_logprobs([twice], workloads.ranks[0])
    unit = -math.log(2) * len(_PASSAGE)
    return Surprise(sum(logprobs[: len(once) - 1]) / unit, sum(logprobs[len(once) - 1 :]) / unit)


def check_language(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Hold the model to plain English, where its only reference comes from the same engine."""
    case = workloads.server.case
    is_tiny = checkpoint_bytes(workloads.server.model_path) < _SMALLEST_TRAINED_BYTES
    is_random = is_tiny or case.serve.get("load-format") == "dummy"
    surprise = None if is_random else measure_surprise(workloads)
    if surprise:
        figures = {"plain text": round(surprise.first, 3), "its copy": round(surprise.copy, 3)}
        oracle.measured["bits for each character"] = figures
        # Without tasks it may be a pruned model, which talks nonsense on a healthy engine.
        require(
            surprise.is_trained or not case.model.tasks or "hf-overrides" in case.serve,
            f"The model does not read like a trained one: plain English takes {surprise.first:.2f} bits for "
            f"each character (limit {_MOST_BITS}) and a copy of it {surprise.copy:.2f} (limit "
            f"{_MOST_BITS_IN_COPY}). Suspect what all cases share: the checkpoint, its loading, or a kernel. "
            "If the model is pruned or untrained, take its `tasks` away.",
        )
    if not (surprise and surprise.is_trained):
        oracle.not_judged.append("self-consistent only")
