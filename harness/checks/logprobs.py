"""Compares two computations of the same logprobs, within the noise of the model and dtype.

Noise is the mean absolute difference between two right computations. Means are compared because
the largest difference is spiky on healthy MoE models, and signed differences cancel.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from harness.checks.client import Completion, CompletionClient, Rank
from harness.errors import HarnessError, require
from harness.matrix.case import Case
from harness.services.server import Server

# By dtype: the floor and the ceiling of noise. The floor is for kernels that repeat themselves bit for
# bit. The ceiling stops a broken server from widening its own tolerance until it passes.
NOISE_RANGE = {"float32": (5e-5, 1e-3), "float16": (0.004, 0.03), "bfloat16": (0.02, 0.12)}
# With activations in 8 bits, in any dtype: the least difference moves some value across a rounding step,
# and a step is far larger than bfloat16's. benchmarks/noise measures it.
QUANTIZED_NOISE_RANGE = (0.07, 0.15)

_WEIGHTS_ONLY = re.compile(r"a16|awq|gptq|gguf|bitsandbytes", re.IGNORECASE)

_MEAN_FACTOR = 1.5
_SMALL_SAMPLE_FACTOR = 8  # over the root of the count of tokens
_SINGLE_TOKEN_FACTOR = 60  # one garbage token among hundreds hardly moves the mean

# Rounding to half precision now and then sends a token to another expert. One such token, which has
# moved a healthy model's logprob by 1, would outweigh all the others of a short answer.
_REROUTED_TOKEN = 3.0

_NO_LOGPROBS = "consistency (the case has no logprobs)"
_SCORED_ONE_BY_ONE = 3  # tokens of each answer, where each costs a request for lack of prompt logprobs


@dataclass(frozen=True)
class LogprobDiff:
    """How far apart two lists of logprobs are, and how far apart they may be."""

    tokens: int
    mean: float
    largest: float
    tolerance: float
    token_tolerance: float

    @classmethod
    def between(
        cls, seen: Sequence[float], expected: Sequence[float], noise: float, reroutes: bool = False
    ) -> "LogprobDiff":
        differences = [abs(one - other) for one, other in zip(seen, expected, strict=True)]
        count = len(differences)
        largest = max(differences)
        token_tolerance = noise * _SINGLE_TOKEN_FACTOR
        if reroutes and count > 1:
            differences.remove(largest)
            token_tolerance = max(token_tolerance, _REROUTED_TOKEN)
        tolerance = noise * (_MEAN_FACTOR + _SMALL_SAMPLE_FACTOR / math.sqrt(count))
        return cls(count, fmean(differences), largest, tolerance, token_tolerance)

    @property
    def within_noise(self) -> bool:
        return self.mean <= self.tolerance and self.largest <= self.token_tolerance

    def record(self) -> dict[str, float]:
        """Return the figures for a check's record, to three digits."""
        return {
            "tokens": self.tokens,
            "mean": float(f"{self.mean:.3g}"),
            "largest": float(f"{self.largest:.3g}"),
            "tolerance": float(f"{self.tolerance:.3g}"),
        }

    def __str__(self) -> str:
        return (
            f"{self.mean:.2g} on average over {self.tokens} tokens (tolerance {self.tolerance:.2g}) "
            f"and {self.largest:.2g} at most (tolerance {self.token_tolerance:.2g})"
        )


def rounds_activations(case: Case) -> bool:
    """Return whether the case computes with activations or a KV cache of 8 bits or fewer."""
    scheme = case.model.quantization or case.serve.get("quantization")
    if scheme and not _WEIGHTS_ONLY.search(str(scheme)):
        return True
    return "8" in str(case.serve.get("kv-cache-dtype"))


def noise_range(case: Case, precision: str | None = None) -> tuple[float, float]:
    """Return the floor and the ceiling of noise for the case's model."""
    floor, ceiling = NOISE_RANGE[precision or case.dtype]
    if rounds_activations(case):
        floor, ceiling = QUANTIZED_NOISE_RANGE
    return floor, case.model.noise_ceiling or ceiling


def clamp_noise(limits: tuple[float, float], measured: float | None) -> float:
    """Return the measured noise kept within its limits, or the ceiling if nothing was measured."""
    floor, ceiling = limits
    return ceiling if measured is None else min(ceiling, max(measured, floor))


@dataclass(frozen=True)
class LogprobComparator:
    """The `oracle` fixture. It compares logprobs, and keeps the figures in the check's record."""

    noise: float
    measured: dict[str, Any]  # goes into the check's record
    reroutes: bool = False  # a mixture of experts in half precision or less
    not_judged: list[str] = field(default_factory=list)  # goes into the verdict

    @classmethod
    def of(
        cls, server: Server, noise: float | None, measured: dict[str, Any], not_judged: list[str]
    ) -> "LogprobComparator":
        """Return a comparator for this server. ``noise`` is what the reference measured, if there is one."""
        precision = server.engine.precision(server.case)
        rounds = precision != "float32" or rounds_activations(server.case)
        clamped = clamp_noise(noise_range(server.case, precision), noise)
        return cls(clamped, measured, server.has_experts and rounds, not_judged)

    def diff(self, seen: Sequence[float], expected: Sequence[float]) -> LogprobDiff:
        return LogprobDiff.between(seen, expected, self.noise, self.reroutes)

    def require_close(self, diff: LogprobDiff, subject: str, against: str, advice: str) -> None:
        """Record the difference under ``subject``, and fail if it is more than noise."""
        self.measured[subject] = diff.record()
        require(diff.within_noise, f"Logprobs of {subject} differ from {against} by {diff}. {advice}")

    def require_consistent(
        self, client: CompletionClient, answers: Sequence[Completion], subject: str, advice: str
    ) -> None:
        """Fail unless generated tokens have the same logprobs when they are sent back as a prompt."""
        if not answers:
            raise HarnessError(f"There is no answer to compare for {subject}.")
        if "logprobs" not in client.server.capabilities:
            if _NO_LOGPROBS not in self.not_judged:
                self.not_judged.append(_NO_LOGPROBS)
            return
        if "prompt_logprobs" not in client.server.capabilities:
            answers = [_last_tokens(answer) for answer in answers]
        for rank in dict.fromkeys(answer.rank for answer in answers):
            own = [answer for answer in answers if answer.rank == rank]
            client.prefetch_logprobs([answer.sequence for answer in own], rank)
            prefilled = [client.rescore(answer) for answer in own]
            seen = [answer.logprobs for answer in own]
            diff = self.diff(_joined(seen), _joined(prefilled))
            first_tokens = self.diff([one[0] for one in seen], [one[0] for one in prefilled])
            where = ""
            if first_tokens.within_noise and "prompt_logprobs" in client.server.capabilities:
                where = "The first token agrees, so decode steps look wrong. "
            against = "a teacher-forced pass over the same tokens"
            self.require_close(diff, subject + on_rank(rank), against, where + advice)


def _last_tokens(answer: Completion) -> Completion:
    """Return the answer with all but its end moved into the prompt."""
    cut = max(0, len(answer.tokens) - _SCORED_ONE_BY_ONE)
    prompt = answer.prompt + answer.tokens[:cut]
    return Completion(prompt, answer.tokens[cut:], answer.logprobs[cut:], answer.text, answer.rank)


def on_rank(rank: Rank) -> str:
    """Return the words that name a DP rank in a message, if the request was pinned to one."""
    return "" if rank is None else f" on DP rank {rank}"


def _joined(lists: Sequence[Sequence[float]]) -> list[float]:
    return [value for values in lists for value in values]
