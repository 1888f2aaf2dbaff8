"""The speed gate: decides from times whether our build is slower. It sends no request and reads no clock.

All sums are over logarithms, so a difference is a ratio of times. A slowdown passes once `size` is ruled
out. It fails if `size` is not ruled out, and it is both significant and at least half of `size`: a true
slowdown of exactly `size` is measured as less in half of all runs.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, variance
from typing import Literal

Decision = Literal["passed", "failed", "undecided"]

FEWEST_ROUNDS = 5  # of each workload, in each placement

_TRIMMED = 0.2  # from each end, since a busy host delays a few rounds by a lot
_EARLY_SWAP = 0.001  # the risk at which the first placement ends because it looks slower
_FIRST_ERROR = 0.25  # times the size: the standard error at which the first placement has enough rounds
_LOPSIDED = 0.6  # with this share of the other placement's error, more rounds in this one hardly help


@dataclass(frozen=True)
class Risks:
    """The chances of a wrong verdict at one look at one workload. benchmarks/speed_gate.py adds them up."""

    false_alarm: float
    miss: float


ROUNDS = Risks(false_alarm=0.0003, miss=0.01)  # looked at after every round
LAUNCHES = Risks(false_alarm=0.003, miss=0.05)  # looked at two or three times


@cache
def _quantile(risk: float, freedom: int) -> float:
    """Return the value that Student's t exceeds with this chance."""
    from scipy.special import stdtrit  # slow to import, and most runs never get here

    return -float(stdtrit(freedom, risk))


@dataclass(frozen=True)
class Estimate:
    """How much slower our build is, as the logarithm of a ratio, with its standard error."""

    mean: float
    error: float
    freedom: int  # degrees of freedom of `error`
    risks: Risks = ROUNDS

    @property
    def slowdown(self) -> float:
        return math.expm1(self.mean)

    @property
    def interval(self) -> tuple[float, float]:
        """Return the 95% interval of `slowdown`. It takes no account of stopping early."""
        margin = self.margin(0.025)
        return math.expm1(self.mean - margin), math.expm1(self.mean + margin)

    def margin(self, risk: float) -> float:
        return _quantile(risk, self.freedom) * self.error

    def decide(self, size: float) -> Decision:
        limit = math.log1p(size)
        if self.mean + self.margin(self.risks.miss) < limit:
            return "passed"
        if self.mean >= limit / 2 and self.mean > self.margin(self.risks.false_alarm):
            return "failed"
        return "undecided"

    def smallest_slowdown(self, size: float) -> float:
        """Return the size if that was ruled out, or else the slowdown that would fail in 7 runs of 10."""
        if self.decide(size) == "passed":
            return size
        return max(size, math.expm1(self.margin(self.risks.false_alarm) + self.margin(0.3)))


def trimmed_mean(values: Sequence[float]) -> Estimate:
    """Return the mean of the middle values, with Yuen's standard error."""
    cut = int(_TRIMMED * len(values))
    middle = sorted(values)[cut : len(values) - cut]
    winsorized = middle[:1] * cut + middle + middle[-1:] * cut
    centre = fmean(winsorized)
    squares = sum((value - centre) ** 2 for value in winsorized)
    error = math.sqrt(squares / (len(middle) * (len(middle) - 1)))
    return Estimate(fmean(middle), error, len(middle) - 1)


def _average(estimates: Sequence[Estimate]) -> Estimate:
    error = math.hypot(*(each.error for each in estimates)) / len(estimates)
    return Estimate(fmean(each.mean for each in estimates), error, sum(each.freedom for each in estimates))


def compare_launches(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """Return how much longer our times are, given one time for each launch and at least three in all."""
    sides = [math.log(time) for time in ours], [math.log(time) for time in theirs]
    freedom = len(ours) + len(theirs) - 2
    squares = sum(variance(side) * (len(side) - 1) for side in sides if len(side) > 1)
    error = math.sqrt(squares / freedom * (1 / len(ours) + 1 / len(theirs)))
    return Estimate(fmean(sides[0]) - fmean(sides[1]), error, freedom, LAUNCHES)


class PairedGate:
    """Judges rounds in which two running builds do the same work in turn.

    The builds swap cards between placements 0 and 1. Both placements count equally, so a slow card cancels.
    `groups` names sets of workloads that are also judged together, which shows a common slowdown sooner.
    """

    def __init__(self, workloads: Iterable[str], groups: dict[str, list[str]], size: float) -> None:
        self.size = size
        self.workloads = list(workloads)
        self._groups = groups
        self._ratios: dict[tuple[str, int], list[float]] = {}
        self._estimates: dict[tuple[str, int], Estimate] = {}
        self._our_times: dict[str, list[float]] = {}

    def add(self, workload: str, placement: int, ours: float, theirs: float) -> None:
        """Take the seconds that each build needed for one round."""
        self._our_times.setdefault(workload, []).append(math.log(ours))
        ratios = self._ratios.setdefault((workload, placement), [])
        ratios.append(math.log(ours / theirs))
        if len(ratios) >= FEWEST_ROUNDS:
            self._estimates[workload, placement] = trimmed_mean(ratios)

    def lacking(self, placement: int) -> list[str]:
        """Return the workloads that have too few rounds in this placement for any verdict."""
        return [name for name in self.workloads if (name, placement) not in self._estimates]

    def wanted(self, placement: int) -> list[str]:
        """Return the workloads that need another round in this placement. With none, swap or stop."""
        if lacking := self.lacking(placement):
            return lacking
        if self.lacking(1 - placement):
            return self._wanted_at_first(placement)
        if self.decide() != "undecided":
            return []
        wanted = []
        for name in self.workloads:
            here, there = self._estimates[name, placement], self._estimates[name, 1 - placement]
            if self.estimate(name).decide(self.size) == "undecided" and here.error > _LOPSIDED * there.error:
                wanted.append(name)
        return wanted

    def decide(self) -> Decision:
        if self.lacking(0) or self.lacking(1):
            return "undecided"
        if all(self.estimate(name).decide(self.size) == "passed" for name in self.workloads):
            return "passed"
        return "failed" if self.failures() else "undecided"

    def failures(self) -> list[str]:
        """Return the workloads and groups that are slower, the most certain first."""
        certainty = {}
        for name in (*self.workloads, *self._groups):
            estimate = self.estimate(name)
            if estimate.decide(self.size) == "failed":
                certainty[name] = estimate.error / estimate.mean
        return sorted(certainty, key=certainty.__getitem__)

    def estimate(self, name: str, placements: Sequence[int] = (0, 1)) -> Estimate:
        """Return the slowdown of a workload, or the mean slowdown of a group."""
        estimates = []
        for workload in self._groups.get(name, [name]):
            estimates += [self._estimates[workload, placement] for placement in placements]
        return _average(estimates)

    def rounds(self, workload: str) -> int:
        return len(self._our_times[workload])

    def our_seconds(self, workload: str) -> float:
        """Return our build's usual time for one round."""
        return math.exp(trimmed_mean(self._our_times[workload]).mean)

    def _wanted_at_first(self, placement: int) -> list[str]:
        """No verdict is possible before the swap, so go on until it looks slower or is precise enough."""
        for name in (*self.workloads, *self._groups):
            estimate = self.estimate(name, [placement])
            if estimate.mean > max(estimate.margin(_EARLY_SWAP), self.size / 2):
                return []
        goal = _FIRST_ERROR * self.size
        return [name for name in self.workloads if self._estimates[name, placement].error > goal]
