"""How many of a drafter's tokens are accepted, as it is compared and kept among the baselines."""

import json
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from harness.accuracy.baselines import output_affecting_options
from harness.matrix.case import Case
from harness.matrix.features import Features
from harness.references.data import Stored

PREFIX = "acceptance"  # of a file's name

_LEAST_DROP = 0.03  # that counts, as a share of the drafts
_SIGMAS = 3
_ANSWER_SPREAD = 0.3  # of the acceptance between two different answers to one prompt
# The share of drafts that may change within the same answer. Below float32, rounding adds to it.
_CHANGED_DRAFTS, _ROUNDED_DRAFTS = 0.03, 0.15


class Acceptance(BaseModel):
    """What the drafter did while the server gave some greedy answers."""

    drafts: int
    accepted: list[int]  # by position in the draft
    answers: list[list[int]]

    @property
    def rates(self) -> dict[str, float]:
        """Return the share of drafts that were accepted up to each position, and of tokens drafted."""
        rates = {}
        for position, count in enumerate(self.accepted, start=1):
            rates[f"acceptance at position {position}"] = count / max(self.drafts, 1)
        # The rates above cannot tell if the drafter sits out some steps.
        rates["the share of tokens that came from drafts"] = sum(self.accepted) / self._tokens
        return rates

    @property
    def _tokens(self) -> int:
        return sum(map(len, self.answers))

    def tolerance(self, other: "Acceptance", exact: bool) -> float:
        """Return how far a rate may fall by chance. Where two answers part, the rest is another text."""
        variance = (_CHANGED_DRAFTS if exact else _ROUNDED_DRAFTS) / max(other.drafts, 1)
        for ours, theirs in zip(self.answers, other.answers, strict=False):
            parted = (len(ours) - common_start(ours, theirs)) / self._tokens
            variance += (_ANSWER_SPREAD * parted) ** 2
        return _LEAST_DROP + _SIGMAS * math.sqrt(variance)

    def drops(self, expected: "Acceptance", exact: bool) -> Iterator[str]:
        """Yield each rate that is lower than the expected one by more than chance."""
        tolerance = self.tolerance(expected, exact)
        for name, before in expected.rates.items():
            now = self.rates.get(name, 0.0)
            if now < before - tolerance:
                yield f"{name} fell from {before:.2f} to {now:.2f} (tolerance {tolerance:.2f})"


def common_start(one: Sequence[int], other: Sequence[int]) -> int:
    """Return for how many tokens two answers are the same."""
    for index, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return index
    return min(len(one), len(other))


class AcceptanceBaseline(Stored):
    """The acceptance that a model and its drafter had on a trusted stack."""

    format: Literal[1]
    source: str
    exact: bool  # it was measured in float32
    workloads: dict[str, Acceptance]

    def drops(self, old: "AcceptanceBaseline") -> Iterator[str]:
        for name, expected in old.workloads.items():
            if name in self.workloads:
                for drop in self.workloads[name].drops(expected, old.exact):
                    yield f"on {name}, {drop}"


@dataclass(frozen=True)
class AcceptanceFile:
    """Where a case's baseline is, and whether the run records a new one."""

    name: Path  # within a folder of baselines
    accepted: Path | None
    recording: bool


def file_name(case: Case, chip: str) -> Path:
    """Return the baseline's name. The layout and the graph mode must not change it, so they are no part."""
    config = Features(case).speculation
    key = [config, output_affecting_options(case), case.serve.get("max-model-len")]
    digest = zlib.crc32(json.dumps(key, sort_keys=True).encode())
    return Path(case.model_name, f"{PREFIX}-{digest:08x}-{case.dtype}-{chip}.json")
