"""Finds a series that gets worse from run to run: the exact one-sided Mann-Kendall test.

It assumes only that, without a drift, each order of the runs is as likely as any other.
"""

import functools
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence

FALSE_ALARMS = 0.01  # the most that a report of healthy runs flags anything, however many series it has


def chance_of_fall(values: Sequence[float]) -> float:
    """Return the share of all orders of these values that fall at least as steadily as this one."""
    values = [round(value, 9) for value in values]  # so that equal values stay equal after arithmetic
    rises = sum(earlier < later for earlier, later in itertools.combinations(values, 2))
    orders = _orders_by_rises(tuple(sorted(Counter(values).values())))
    return sum(orders[: rises + 1]) / sum(orders)


@functools.cache
def _orders_by_rises(ties: tuple[int, ...]) -> list[int]:
    """Return how many orders have 0, 1, 2... rising pairs, given the size of each group of equal values.

    These are the coefficients of the q-multinomial: the product of (1 - q^n) / (1 - q^k), with n counting
    all values and k counting within a group.
    """
    counts = [1] + [0] * math.comb(sum(ties), 2)
    n = 0
    for size in ties:
        for k in range(1, size + 1):
            n += 1
            for power in reversed(range(n, len(counts))):
                counts[power] -= counts[power - n]
            for power in range(k, len(counts)):
                counts[power] += counts[power - k]
    return counts


def fitted_change(values: Sequence[float]) -> float:
    """Return the change from the first run to the last, along the line that fits them best."""
    if len(values) < 2:
        return 0.0
    return statistics.linear_regression(range(len(values)), values).slope * (len(values) - 1)


def fewest_runs(level: float) -> int:
    """Return how many runs it takes before even a steady fall has a chance as small as `level`."""
    runs = 2
    while 1 / math.factorial(runs) > level:
        runs += 1
    return runs
