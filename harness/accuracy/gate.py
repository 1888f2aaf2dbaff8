"""The accuracy gate: a one-sided, paired test that may stop after any item.

Two gamblers watch each item's loss: its baseline score minus its score now. One bets that the run is
worse than the baseline, the other that it is less than `drop` worse. A gambler who is wrong expects
to gain nothing, and so multiplies the stake by 1/p with a chance of at most p, however often we look
(Ville's inequality). The first to get that rich decides.
"""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import SupportsFloat

from harness.matrix.tasks import DEFAULT_DROP

FALSE_ALARMS = 0.0015  # the most that healthy runs fail
EARLY_MISSES = 0.05  # the most that runs worse by `drop` pass early
STANDARD_ERRORS = 3  # for a verdict that is taken once, on all items
SEEN_Z = 0.524  # a drop counts as seen if it fails 70% of runs; this is the normal quantile

# size of bet -> its share of the stake. Any sizes below 1 are valid; these are quick at 1% to 8% flips.
_WORSE_WEIGHTS = {0.15: 0.04, 0.43: 0.76, 0.8: 0.2}
_NO_DROP_WEIGHTS = {0.25: 0.1, 0.6: 0.65, 0.9: 0.25}

_ORDER_SEED = 1234


@dataclass(frozen=True)
class Verdict:
    passed: bool
    items_used: int
    items_total: int
    score: float  # both scores are over the items used
    baseline: float
    lost: int
    gained: int
    interval: tuple[float, float]  # 95%, of score minus baseline; takes no account of stopping early
    smallest_drop: float | None  # None if the items are too few to show anything but a collapse


class _EProcess:
    def __init__(self, bets: dict[float, float], risk: float) -> None:
        self._wealth = dict(bets)
        self._goal = 1 / risk
        self.won = False

    def collect(self, payoff: float) -> None:
        if not self.won:
            self._wealth = {bet: wealth * (1 + bet * payoff) for bet, wealth in self._wealth.items()}
            self.won = sum(self._wealth.values()) >= self._goal


class Gate:
    """Takes one metric's pairs of scores, in an order that does not depend on them."""

    def __init__(self, items_total: int, drop: float) -> None:
        self._items_total = items_total
        self._drop = drop
        self._worse = _EProcess(_WORSE_WEIGHTS, FALSE_ALARMS)
        self._holding = _EProcess(_NO_DROP_WEIGHTS, EARLY_MISSES)
        self._pairs: list[tuple[float, float]] = []

    def add(self, baseline: float, outcome: float) -> None:
        self._pairs.append((baseline, outcome))
        self._worse.collect(baseline - outcome)
        self._holding.collect(self._drop - (baseline - outcome))

    @property
    def items_used(self) -> int:
        return len(self._pairs)

    @property
    def failed(self) -> bool:
        return self._worse.won

    @property
    def cleared(self) -> bool:
        """A loss of `drop` is ruled out, or no item is left."""
        return self._holding.won or self.items_used == self._items_total

    def verdict(self) -> Verdict:
        used = self.items_used
        changes = [outcome - baseline for baseline, outcome in self._pairs]
        change = sum(changes) / used
        # Half an item added to each kind of flip keeps the interval honest when none flipped.
        error = math.sqrt(sum((each - change) ** 2 for each in changes) + 1) / used
        # A fault adds losses, so the gains alone tell how much healthy runs differ.
        flips = 2 * sum(each for each in changes if each > 0) / used
        smallest = smallest_drop(self._items_total, flips)
        if smallest is not None and used < self._items_total:
            smallest = max(smallest, self._drop)
        # A gambler needs 14 losses to win, which a very small task cannot supply however wrong the run is.
        collapsed = used == self._items_total and change + STANDARD_ERRORS * error < -self._drop
        return Verdict(
            passed=not (self.failed or collapsed),
            items_used=used,
            items_total=self._items_total,
            score=sum(outcome for _, outcome in self._pairs) / used,
            baseline=sum(baseline for baseline, _ in self._pairs) / used,
            lost=sum(each < 0 for each in changes),
            gained=sum(each > 0 for each in changes),
            interval=(change - 1.96 * error, change + 1.96 * error),
            smallest_drop=smallest,
        )


def smallest_drop(items: int, flips: float) -> float | None:
    """The least loss that the gate sees in so many items, if this share flips between healthy runs."""
    for thousandths in range(1, 1001):
        drop = thousandths / 1000
        gained = flips / 2 * (1 - drop)
        lost = gained + drop
        for bet, share in _WORSE_WEIGHTS.items():
            up, down = math.log1p(bet), math.log1p(-bet)
            growth = lost * up + gained * down
            variance = max(0.0, lost * up**2 + gained * down**2 - growth**2)
            if items * growth - SEEN_Z * math.sqrt(items * variance) >= -math.log(FALSE_ALARMS * share):
                return drop
    return None


def shuffled(items: int) -> list[int]:
    """The one order in which items are asked and judged."""
    draw = random.Random(_ORDER_SEED).random  # the only method whose sequence Python promises to keep
    return sorted(range(items), key=lambda _: draw())


def judge(
    baseline: Iterable[SupportsFloat], outcomes: Iterable[SupportsFloat], drop: float = DEFAULT_DROP
) -> Verdict:
    """Is ``outcomes`` worse than ``baseline``? Both hold a score from 0 to 1 for each item, in one order.

    The pairs are shuffled as in a live run, so that order need not be random.
    """
    before, after = _scores("baseline", baseline), _scores("outcomes", outcomes)
    if len(before) != len(after):
        raise ValueError(f"baseline has {len(before)} items and outcomes {len(after)}; they must pair up.")
    if not 0 < drop < 1:
        raise ValueError(f"drop is {drop}; it must lie between 0 and 1, as 0.03 does for three points.")
    gate = Gate(len(before), drop)
    for index in shuffled(len(before)):
        gate.add(before[index], after[index])
        if gate.failed or gate.cleared:
            break
    return gate.verdict()


def _scores(name: str, given: Iterable[SupportsFloat]) -> list[float]:
    scores = []
    for index, value in enumerate(given):
        if not hasattr(value, "__float__") or not 0 <= float(value) <= 1:
            raise ValueError(f"{name}[{index}] is {value!r}; each score must be a number from 0 to 1.")
        scores.append(float(value))
    if not scores:
        raise ValueError(f"{name} is empty; there is nothing to judge.")
    return scores
