"""How far two computations of the same logprobs may differ.

Noise is the mean absolute difference between two right computations. Means are compared because
the largest difference is spiky on healthy MoE models, and signed differences cancel.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from harness.matrix.case import Case

# By dtype: the least and the most noise that is believed. The floor is for kernels that repeat
# themselves bit for bit, and the ceiling keeps a broken server from calibrating itself green.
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


@dataclass(frozen=True)
class Gap:
    tokens: int
    mean: float
    largest: float
    tolerance: float
    token_tolerance: float

    @classmethod
    def between(
        cls, seen: Sequence[float], expected: Sequence[float], noise: float, reroutes: bool = False
    ) -> "Gap":
        differences = [abs(one - other) for one, other in zip(seen, expected, strict=True)]
        count, largest, token_tolerance = len(differences), max(differences), noise * _SINGLE_TOKEN_FACTOR
        if reroutes and count > 1:
            differences.remove(largest)
            token_tolerance = max(token_tolerance, _REROUTED_TOKEN)
        tolerance = noise * (_MEAN_FACTOR + _SMALL_SAMPLE_FACTOR / math.sqrt(count))
        return cls(count, fmean(differences), largest, tolerance, token_tolerance)

    @property
    def within_noise(self) -> bool:
        return self.mean <= self.tolerance and self.largest <= self.token_tolerance

    def record(self) -> dict[str, float]:
        figures = {"mean": self.mean, "largest": self.largest, "tolerance": self.tolerance}
        return {"tokens": self.tokens, **{name: float(f"{value:.3g}") for name, value in figures.items()}}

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
    """Return the least and the most noise that is believed of the case's model."""
    floor, ceiling = NOISE_RANGE[precision or case.dtype]
    if rounds_activations(case):
        floor, ceiling = QUANTIZED_NOISE_RANGE
    return floor, case.model.noise_ceiling or ceiling


def believed_noise(limits: tuple[float, float], measured: float | None) -> float:
    """Return the measured noise kept within its limits, or the ceiling if nothing was measured."""
    floor, ceiling = limits
    return ceiling if measured is None else min(ceiling, max(measured, floor))
