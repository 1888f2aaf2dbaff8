"""The accuracy gate: a one-sided, paired test that may stop after any item.

An item's loss is its baseline score minus its score now. Two e-processes read the losses: one tests
"the run is worse than the baseline", the other "it is less than `drop` worse". While its claim is false,
an e-process reaches 1/p with a chance of at most p, however often we look (Ville's inequality).
If the items run out first, an exact test uses the chance of a false alarm that is still left.
"""

import math
import random
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from statistics import fmean
from typing import SupportsFloat

from harness.matrix.tasks import DEFAULT_DROP

FALSE_ALARMS = 0.0015  # the most that healthy runs fail
EARLY_MISSES = 0.05  # the most that runs worse by `drop` pass early
SEEN_Z = 0.524  # a drop counts as seen if it fails 70% of runs; this is the normal quantile
FEWEST_LOSSES = math.ceil(-math.log2(FALSE_ALARMS))  # with fewer, the exact test cannot fail a run

# Each e-process is a mixture: rate -> weight. Any rates below 1 are valid; these are quick at 1% to 8% flips.
_WORSE_WEIGHTS = {0.15: 0.04, 0.43: 0.76, 0.8: 0.2}
_NO_DROP_WEIGHTS = {0.25: 0.1, 0.6: 0.65, 0.9: 0.25}

_POINTS = 100  # the exact test counts an item's loss in hundredths
_FAILING_Z = 3.15  # about where the exact test starts to fail a run
_PASSING_Z = 2  # below this it is not worth computing
_COLLAPSE_ITEMS = 5
_MOST_REPEATS = 1024
_ORDER_SEED = 1234
_FAR = 1000  # items, beyond which the gate's end is not estimated
_ITEMS_PER_FLIP = 25  # about how many more items a healthy run needs for each that changes


@dataclass(frozen=True)
class Verdict:
    """What the gate found for one metric. `harness.judge` returns it."""

    passed: bool
    items_used: int
    items_total: int
    score: float  # both scores are over the items used
    baseline: float
    lost: int
    gained: int
    interval: tuple[float, float]  # 95%, of score minus baseline; takes no account of stopping early
    smallest_drop: float | None  # None if the items are too few to show anything but a collapse


@dataclass(frozen=True)
class Power:
    """Estimates how small a drop the gate fails in 70% of runs, with a normal approximation."""

    items: float
    noise: float  # the mean squared change of an item between healthy runs; for 0 or 1, the share that flips
    score: float = 1.0
    repeats: int = 1

    def sees(self, drop: float) -> bool:
        """Return whether a fault that spoils answers at random, and so costs `drop`, is seen."""
        if drop > self.score:
            return False
        fault = drop / self.repeats + (1 - 1 / self.repeats) * drop**2 / self.score
        mean_square = self.noise * (1 - drop) + fault
        spread = math.sqrt(max(0.0, mean_square - drop**2))
        return math.sqrt(self.items) * drop >= _FAILING_Z * math.sqrt(mean_square) + SEEN_Z * spread

    def smallest_drop(self) -> float | None:
        """Return the least drop that is seen, or None if there is none."""
        for thousandths in range(1, 1001):
            if self.sees(thousandths / 1000):
                return thousandths / 1000
        return None

    def repeats_to_see(self, drop: float) -> int | None:
        """Return the repeats that a sampled task needs, or None if no number is enough."""
        repeats = self.repeats
        while (repeats := repeats * 2) <= _MOST_REPEATS:
            if Power(self.items, self.noise * self.repeats / repeats, self.score, repeats).sees(drop):
                return repeats
        return None

    def items_to_see(self, drop: float) -> int | None:
        """Return the items that the task needs, in hundreds, or None if no number is enough."""
        for items in range(100, 1_000_000, 100):
            if Power(items, self.noise, self.score, self.repeats).sees(drop):
                return items
        return None


class _EProcess:
    """Evidence that some values have a mean above zero."""

    def __init__(self, weights: dict[float, float], risk: float) -> None:
        self._terms = dict(weights)
        self._goal = 1 / risk
        self.decided = False

    def add(self, value: float) -> None:
        if self.decided:
            return
        for rate in self._terms:
            self._terms[rate] *= 1 + rate * value
        self.decided = sum(self._terms.values()) >= self._goal

    def count_to_goal(self, value: float) -> float:
        """Return how often `value` must be added to decide, or infinity if that is far."""

        def decides(count: int) -> bool:
            return sum(term * (1 + rate * value) ** count for rate, term in self._terms.items()) >= self._goal

        count = bisect_left(range(_FAR), True, key=decides)
        return count if count < _FAR else math.inf


class _SignFlipTest:
    """Tests whether losses outweigh gains. Between healthy runs, a change is as likely to go either way."""

    def __init__(self) -> None:
        self._sizes: list[int] = []  # of each change, in points
        self._net_loss = 0
        self._offsets = [(0.0,) * len(_WORSE_WEIGHTS)]  # the e-process's, after each change
        self.failed_early = False

    def add(self, loss: int) -> None:
        if not loss:
            return
        self._sizes.append(abs(loss))
        self._net_loss += loss
        offsets = []
        for rate, offset in zip(_WORSE_WEIGHTS, self._offsets[-1], strict=True):
            offsets.append(offset + math.log(math.cosh(math.atanh(rate) * loss / _POINTS)))
        self._offsets.append(tuple(offsets))
        self.failed_early |= _is_enough(self._net_loss, self._offsets[-1])

    def fails_at_end(self) -> bool:
        """Return whether it is rare enough for a healthy run to fail early or else to lose this much."""
        if self._net_loss <= _PASSING_Z * math.hypot(*self._sizes):
            return False
        import numpy  # slow to import, and most runs never get here

        unit = math.gcd(*self._sizes)
        # chances[n]: the chance that n units were lost so far, the others gained, with no early failure.
        chances = numpy.ones(1)
        for size, offsets in zip(self._sizes, self._offsets[1:], strict=True):
            padding = numpy.zeros(size // unit)
            chances = (numpy.append(chances, padding) + numpy.append(padding, chances)) / 2
            total = (len(chances) - 1) * unit
            net_losses = range(-total, total + 1, 2 * unit)
            chances[bisect_left(net_losses, True, key=partial(_is_enough, offsets=offsets)) :] = 0
        milder = chances[: net_losses.index(self._net_loss)].sum()
        return bool(1 - milder <= FALSE_ALARMS)


def _is_enough(net_loss: int, offsets: Sequence[float]) -> bool:
    """Return whether the e-process for "worse" has reached its goal."""
    evidence = 0.0
    for (rate, weight), offset in zip(_WORSE_WEIGHTS.items(), offsets, strict=True):
        exponent = math.atanh(rate) * net_loss / _POINTS - offset
        evidence += weight * math.exp(min(exponent, 50))
    return evidence >= 1 / FALSE_ALARMS


class Gate:
    """Judges one metric. It takes scores in an order that does not depend on them.

    `baseline` has a score for each item's index. `weights`, from 0 to 1, is for items that count unequally.
    """

    def __init__(
        self,
        baseline: dict[int, float],
        drop: float,
        weights: dict[int, float] | None = None,
        repeats: int = 1,
    ) -> None:
        self.baseline = baseline
        self._drop = drop
        self._weights = weights or dict.fromkeys(baseline, 1.0)
        self._repeats = repeats
        self._worse = _SignFlipTest()
        self._no_drop = _EProcess(_NO_DROP_WEIGHTS, EARLY_MISSES)
        self._outcomes: dict[int, float] = {}
        self._flips = 0
        self._mean_weight = fmean(self._weights.values())

    def add(self, index: int, outcome: float) -> None:
        self._outcomes[index] = outcome
        loss, weight = self.baseline[index] - outcome, self._weights[index]
        points = round(loss * _POINTS)
        self._flips += points != 0
        self._worse.add(int(math.copysign(math.ceil(abs(points) * weight), points)))
        self._no_drop.add(weight * (self._drop - loss))

    @property
    def settled(self) -> bool:
        return self._worse.failed_early or self._no_drop.decided or self._complete

    def items_to_pass(self) -> float:
        """Estimate how many more items the gate needs, if items go on changing as often as so far."""
        if self.settled:
            return 0
        if_none_flips = self._no_drop.count_to_goal(self._mean_weight * self._drop)
        return if_none_flips * (1 + _ITEMS_PER_FLIP * self._flips / max(1, len(self._outcomes)))

    @property
    def inconclusive(self) -> bool:
        """Return whether a loss of `drop` is not ruled out, and would probably have passed."""
        return not (self._no_drop.decided or self.power().sees(self._drop))

    def power(self) -> Power:
        # A fault adds losses, so the gains alone tell how much healthy runs differ.
        squared_gains = sum(change**2 for change in self._changes().values() if change > 0)
        weights = self._weights.values()
        return Power(
            items=sum(weights) ** 2 / math.hypot(*weights) ** 2,
            noise=2 * squared_gains / len(self._outcomes),
            score=self._mean(self.baseline),
            repeats=self._repeats,
        )

    def verdict(self) -> Verdict:
        changes = self._changes()
        change = self._mean(changes)
        score = self._mean(self._outcomes)
        lost = sum(each < 0 for each in changes.values())
        # Half an item added to each kind of flip keeps the interval honest when none flipped.
        squares, weight = 1.0, 0.0
        for index, each in changes.items():
            squares += (self._weights[index] * (each - change)) ** 2
            weight += self._weights[index]
        margin = 1.96 * math.sqrt(squares) / weight

        failed = self._worse.failed_early
        smallest = self.power().smallest_drop()
        if self._complete:
            # From FEWEST_LOSSES on, the exact test fails a collapse too. A run refuses lower baselines.
            collapsed = score == 0 and lost >= _COLLAPSE_ITEMS
            failed = failed or collapsed or self._worse.fails_at_end()
        elif smallest is not None:
            smallest = max(smallest, self._drop)
        return Verdict(
            passed=not failed,
            items_used=len(changes),
            items_total=len(self.baseline),
            score=score,
            baseline=self._mean({index: self.baseline[index] for index in changes}),
            lost=lost,
            gained=sum(each > 0 for each in changes.values()),
            interval=(max(-1.0, change - margin), min(1.0, change + margin)),
            smallest_drop=smallest,
        )

    def run(self, outcomes: Sequence[float]) -> Verdict:
        """Read every item's outcome in the order of a live run, until settled, and return the verdict."""
        for index in shuffled(len(outcomes)):
            if index in self.baseline:
                self.add(index, outcomes[index])
                if self.settled:
                    break
        return self.verdict()

    @property
    def _complete(self) -> bool:
        return len(self._outcomes) == len(self.baseline)

    def _changes(self) -> dict[int, float]:
        # A baseline's file keeps six digits, so smaller differences are no change.
        return {index: round(score - self.baseline[index], 5) for index, score in self._outcomes.items()}

    def _mean(self, values: dict[int, float]) -> float:
        total = sum(self._weights[index] * value for index, value in values.items())
        return total / sum(self._weights[index] for index in values)


@lru_cache(maxsize=8)
def shuffled(items: int) -> tuple[int, ...]:
    """Return the one order in which items are sent and judged."""
    draw = random.Random(_ORDER_SEED).random  # the only method whose sequence Python promises to keep
    return tuple(sorted(range(items), key=lambda _: draw()))


def judge(
    baseline: Iterable[SupportsFloat], outcomes: Iterable[SupportsFloat], drop: float = DEFAULT_DROP
) -> Verdict:
    """Return whether `outcomes` is worse than `baseline`. Both hold a score from 0 to 1 for each item.

    The pairs are shuffled as in a live run, so their order need not be random.
    Raises ValueError for bad input, and for a baseline so low that a score of 0 would pass.
    """
    before, after = _scores("baseline", baseline), _scores("outcomes", outcomes)
    if len(before) != len(after):
        raise ValueError(f"baseline has {len(before)} items and outcomes {len(after)}; they must pair up.")
    if not 0 < drop < 1:
        raise ValueError(f"drop is {drop}; it must lie between 0 and 1, as 0.03 does for three points.")
    by_index = dict(enumerate(before))
    if Gate(by_index, drop).run([0.0] * len(before)).passed:
        raise ValueError(
            f"baseline scores {sum(before):g} of {len(before)}, which is too low to fall: "
            "a score of 0 would pass. Use more items or a smaller drop."
        )
    return Gate(by_index, drop).run(after)


def _scores(name: str, given: Iterable[SupportsFloat]) -> list[float]:
    scores = []
    for index, value in enumerate(given):
        if not hasattr(value, "__float__") or not 0 <= float(value) <= 1:
            raise ValueError(f"{name}[{index}] is {value!r}; each score must be a number from 0 to 1.")
        scores.append(float(value))
    if not scores:
        raise ValueError(f"{name} is empty; there is nothing to judge.")
    return scores
