"""The speed gate: decides from times whether our build is slower. It sends no request and reads no clock.

All sums are over logarithms, so a difference is a ratio of times. A slowdown passes once `size` is ruled
out. It fails if `size` is not ruled out, and it is both significant and at least half of `size`: a true
slowdown of exactly `size` is measured as less in half of all runs.
"""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean, variance
from typing import Literal

Decision = Literal["passed", "failed", "undecided"]

FEWEST_ROUNDS = 5  # of each workload, in each placement

_TRIMMED = 0.2  # from each end, since a busy host delays a few rounds by a lot
_EARLY_SWAP = 0.001  # the risk at which the first placement ends because it looks slower
_FIRST_ERROR = 0.25  # times the size: the standard error at which the first placement has enough rounds
_LOPSIDED = 3  # the most times that one placement may have the rounds of the other
_NOISY = 0.05  # the spread of one round's ratio
_FEWEST_IF_NOISY = 20
_MOST_LAGS = 12


@dataclass(frozen=True)
class Risks:
    """The chances of a wrong verdict at one look at one workload. benchmarks/speed_gate.py adds them up."""

    false_alarm: float
    miss: float


ROUNDS = Risks(false_alarm=0.00005, miss=0.01)  # looked at after every round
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

    @property
    def visible(self) -> float:
        """Return the slowdown that would be significant in 7 runs of 10."""
        return math.expm1(self.margin(self.risks.false_alarm) + self.margin(0.3))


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
    """Return the mean of independent estimates, with Satterthwaite's degrees of freedom."""
    squares = sum(each.error**2 for each in estimates)
    freedom = min(each.freedom for each in estimates)
    if squares:
        freedom = max(
            freedom, int(1 / sum((each.error**2 / squares) ** 2 / each.freedom for each in estimates))
        )
    return Estimate(fmean(each.mean for each in estimates), math.sqrt(squares) / len(estimates), freedom)


def _persistence(residuals: Sequence[float]) -> float:
    """Return how much wider an error is because neighbouring rounds err alike (Newey and West).

    On a busy host, one build can share a core with another program for seconds at a time.
    """
    squares = sum(each**2 for each in residuals)
    lags = min(_MOST_LAGS, len(residuals) // 10)
    total = squares
    for lag in range(1, lags + 1):
        total += 2 * (1 - lag / (lags + 1)) * sum(map(operator.mul, residuals, residuals[lag:]))
    return math.sqrt(total / squares) if total > squares else 1


def compare_launches(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """Return how much longer our times are, given one time for each launch and at least three in all."""
    sides = [math.log(time) for time in ours], [math.log(time) for time in theirs]
    freedom = len(ours) + len(theirs) - 2
    squares = sum(variance(side) * (len(side) - 1) for side in sides if len(side) > 1)
    error = math.sqrt(squares / freedom * (1 / len(ours) + 1 / len(theirs)))
    return Estimate(fmean(sides[0]) - fmean(sides[1]), error, freedom, LAUNCHES)


class _Pooled:
    """One workload's rounds. The placements share a spread, since a few rounds can agree by luck."""

    def __init__(self, ratios: dict[int, list[float]]) -> None:
        self._counts = {placement: len(values) for placement, values in ratios.items()}
        self._means = {placement: trimmed_mean(values) for placement, values in ratios.items()}
        self._freedom = sum(each.freedom for each in self._means.values())
        squares = 0.0
        for placement, each in self._means.items():
            squares += each.error**2 * self._counts[placement] * each.freedom
        self._spread = math.sqrt(squares / self._freedom)

    def estimate(self) -> Estimate:
        errors = []
        for placement, each in self._means.items():
            errors.append(max(each.error, self._spread / math.sqrt(self._counts[placement])))
        mean = fmean(each.mean for each in self._means.values())
        return Estimate(mean, math.hypot(*errors) / len(errors), self._freedom)

    def residual(self, placement: int, ratio: float) -> float:
        """Return how far a round is from the mean, kept within one spread."""
        return max(-self._spread, min(self._spread, ratio - self._means[placement].mean))


class PairedGate:
    """Judges rounds in which two running builds do the same work in turn.

    The builds swap cards between placements 0 and 1. Both placements count equally, so a slow card cancels.
    `groups` names sets of workloads that are also judged together, which shows a common slowdown sooner.
    """

    def __init__(self, workloads: Iterable[str], groups: dict[str, list[str]], size: float) -> None:
        self.size = size
        self.workloads = list(workloads)
        self._groups = groups
        self._rounds: list[tuple[str, int, float]] = []  # workload, placement and ratio, in order of time
        self._counts: Counter[tuple[str, int]] = Counter()
        self._our_times: dict[str, list[float]] = {}
        self._cached: dict[str, Estimate] = {}

    def add(self, workload: str, placement: int, ours: float, theirs: float) -> None:
        """Take the seconds that each build needed for one round."""
        self._rounds.append((workload, placement, math.log(ours / theirs)))
        self._counts[workload, placement] += 1
        self._our_times.setdefault(workload, []).append(math.log(ours))
        self._cached.clear()

    def lacking(self, placement: int) -> list[str]:
        """Return the workloads that have too few rounds in this placement for any verdict."""
        return [name for name in self.workloads if self._counts[name, placement] < FEWEST_ROUNDS]

    def wanted(self, placement: int) -> list[str]:
        """Return the workloads that need another round in this placement. With none, swap or stop."""
        if self.lacking(placement):
            return self.workloads
        if self.lacking(1 - placement):
            return self._wanted_at_first(placement)
        if self.decide() != "undecided":
            return []
        wanted = []
        for name in self.workloads:
            lopsided = self._counts[name, placement] >= _LOPSIDED * self._counts[name, 1 - placement]
            if self.decision(name) == "undecided" and not lopsided:
                wanted.append(name)
        return wanted

    def decide(self) -> Decision:
        if self.lacking(0) or self.lacking(1):
            return "undecided"
        if all(self.decision(name) == "passed" for name in self.workloads):
            return "passed"
        return "failed" if self.failures() else "undecided"

    def decision(self, name: str) -> Decision:
        """Return the verdict on a workload or a group, if both placements have their share of rounds."""
        for workload in self.members(name):
            fewer, more = sorted(self._counts[workload, placement] for placement in (0, 1))
            if fewer < self._fewest() or fewer * _LOPSIDED < more:
                return "undecided"
        return self.estimate(name).decide(self.size)

    def failures(self) -> list[str]:
        """Return the workloads and groups that are slower. The first is the best name for the slowdown."""
        ranks = {}
        for name in (*self.workloads, *self._groups):
            estimate, members = self.estimate(name), self.members(name)
            if self.decision(name) == "failed":
                uneven = any(self.estimate(each).mean < estimate.mean / 2 for each in members)
                ranks[name] = (uneven, -len(members), estimate.error / estimate.mean)
        return sorted(ranks, key=ranks.__getitem__)

    def estimate(self, name: str) -> Estimate:
        """Return the slowdown of a workload, or the mean slowdown of a group, in the placements so far."""
        if name not in self._cached:
            self._cached[name] = self._estimate(self.members(name))
        return self._cached[name]

    def members(self, name: str) -> list[str]:
        """Return the workloads of a group, or else the one of this name."""
        return self._groups.get(name, [name])

    def rounds(self, workload: str) -> int:
        return len(self._our_times[workload])

    def our_seconds(self, workload: str) -> float:
        """Return our build's usual time for one round."""
        return math.exp(trimmed_mean(self._our_times[workload]).mean)

    def _estimate(self, workloads: Sequence[str]) -> Estimate:
        rounds = [each for each in self._rounds if each[0] in workloads]
        ratios: dict[str, dict[int, list[float]]] = {name: {} for name in workloads}
        for name, placement, ratio in rounds:
            ratios[name].setdefault(placement, []).append(ratio)
        pooled = {name: _Pooled(by_placement) for name, by_placement in ratios.items()}
        residuals = [pooled[name].residual(placement, ratio) for name, placement, ratio in rounds]
        average = _average([each.estimate() for each in pooled.values()])
        return replace(average, error=average.error * _persistence(residuals))

    def _fewest(self) -> int:
        """Return how many rounds a placement needs. On a noisy host, a few can all fall in one slow spell."""
        spread = fmean(self.estimate(name).error * math.sqrt(self.rounds(name)) for name in self.workloads)
        return _FEWEST_IF_NOISY if spread > _NOISY else FEWEST_ROUNDS

    def _wanted_at_first(self, placement: int) -> list[str]:
        """No verdict is possible before the swap, so go on until it looks slower or is precise enough."""
        if any(self._counts[name, placement] < self._fewest() for name in self.workloads):
            return self.workloads
        for name in (*self.workloads, *self._groups):
            estimate = self.estimate(name)
            if estimate.mean > max(estimate.margin(_EARLY_SWAP), self.size / 2):
                return []
        return [name for name in self.workloads if self.estimate(name).error > _FIRST_ERROR * self.size]
