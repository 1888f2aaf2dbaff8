"""Picks few rows in which every feasible tuple of axis values appears."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

MAX_TUPLES = 300_000

Row = tuple[int, ...]  # for each axis, the index of a value
Partial = tuple[tuple[int, int], ...]  # (axis, value) pairs


class Grid:
    """Sets of rows as integers with one bit for each row, so that a million rows cost little."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = tuple(sizes)
        total = math.prod(sizes)
        self.everything = (1 << total) - 1
        self.strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        self.having: list[list[int]] = []  # [axis][value] -> the rows with that value
        for size, stride in zip(sizes, self.strides, strict=True):
            period = "0" * stride * (size - 1) + "1" * stride
            first = int(period * (total // len(period)), 2)
            self.having.append([first << value * stride for value in range(size)])

    def where(self, values: Iterable[tuple[int, int]]) -> int:
        """Return the rows with all of these (axis, value) pairs."""
        rows = self.everything
        for axis, value in values:
            rows &= self.having[axis][value]
        return rows

    def any_of(self, axis: int, values: Iterable[int]) -> int:
        """Return the rows with any of these values on one axis."""
        rows = 0
        for value in values:
            rows |= self.having[axis][value]
        return rows

    def combinations(self, axes: Sequence[int]) -> Iterator[Partial]:
        """Yield each way to choose one value on each of these axes."""
        for values in itertools.product(*(range(self.sizes[axis]) for axis in axes)):
            yield tuple(zip(axes, values, strict=True))

    def set_of(self, rows: Iterable[Row]) -> int:
        """Return the set of these rows."""
        return sum(map(self.only, set(rows)))

    def only(self, row: Row) -> int:
        """Return the set of one row."""
        return 1 << sum(value * stride for value, stride in zip(row, self.strides, strict=True))

    def rows(self, rows: int) -> Iterator[Row]:
        """Yield the rows of a set, in order."""
        present = (bit == "1" for bit in reversed(f"{rows:b}"))
        return itertools.compress(itertools.product(*map(range, self.sizes)), present)

    def moved(self, rows: int, axis: int, source: int, target: int) -> int:
        """Return the rows that have ``source`` on this axis, each with ``target`` in its place."""
        stride = self.strides[axis]
        at_zero = (rows & self.having[axis][source]) >> (source * stride)
        return at_zero << (target * stride)

    def first(self, rows: int, preference: Sequence[Sequence[int]]) -> Row:
        """Return the row that takes the most preferred value on each axis in turn."""
        row = []
        for having, values in zip(self.having, preference, strict=True):
            row.append(next(value for value in values if rows & having[value]))
            rows &= having[row[-1]]
        return tuple(row)


class TooManyTuples(Exception):
    """The cover would take too long to compute, and to run."""


def cover(
    grid: Grid, valid: int, strength: int, given: Sequence[Row], preference: Sequence[Sequence[int]]
) -> list[Row]:
    """Return the rows to add to ``given``. Where it makes no difference, a row takes the preferred values."""
    if strength == 0:
        return []
    live = []  # for each axis, the values that some valid row has
    for axis, values in enumerate(preference):
        live.append([value for value in values if valid & grid.having[axis][value]])
    sizes = [len(values) for values in live if len(values) > 1]
    if strength >= len(sizes):
        if valid.bit_count() > MAX_TUPLES:  # here each row is one tuple
            raise TooManyTuples
        return sorted(set(grid.rows(valid)) - set(given))
    if _count_tuples(sizes, strength) > MAX_TUPLES:
        raise TooManyTuples
    return _Greedy(grid, valid, strength, live).rows(given)


def _count_tuples(sizes: Sequence[int], strength: int) -> int:
    """Return how many ways there are to choose ``strength`` axes, and one value of each."""
    counts = [1] + [0] * strength
    for size in sizes:
        counts = [1] + [shorter * size + count for shorter, count in itertools.pairwise(counts)]
    return counts[strength]


class _Greedy:
    """Starts each row from the rarest tuple still missing, and fills it with what covers most."""

    def __init__(self, grid: Grid, valid: int, strength: int, live: list[list[int]]) -> None:
        self.grid = grid
        self.valid = valid
        self.strength = strength
        self.live = live
        self.axes = [axis for axis, values in enumerate(live) if len(values) > 1]
        self.axes.sort(key=lambda axis: -len(live[axis]))
        # A tuple's key is the sum of its values' codes: digits of one mixed-radix number.
        self.codes: list[list[int]] = []
        unit = 1
        for size in grid.sizes:
            self.codes.append([(value + 1) * unit for value in range(size)])
            unit *= size + 1
        self.times_covered: Counter[int] = Counter()

    def rows(self, given: Sequence[Row]) -> list[Row]:
        for row in given:
            self.times_covered.update(self._keys(row))
        rows = []
        for _, partial in sorted(self._feasible(self.valid, (), 0), key=lambda found: found[0]):
            if sum(self.codes[axis][value] for axis, value in partial) not in self.times_covered:
                rows.append(self._complete(partial))
                self.times_covered.update(self._keys(rows[-1]))
        return sorted(row for row in rows if not self._drop_if_redundant(row))

    def _feasible(self, rows: int, partial: Partial, start: int) -> Iterator[tuple[int, Partial]]:
        """Yield the count of valid rows that hold a tuple, and the tuple, for each that has any."""
        if len(partial) == self.strength:
            yield rows.bit_count(), partial
            return
        for position in range(start, len(self.axes) - self.strength + len(partial) + 1):
            axis = self.axes[position]
            for value in self.live[axis]:
                if narrower := rows & self.grid.having[axis][value]:
                    yield from self._feasible(narrower, (*partial, (axis, value)), position + 1)

    def _complete(self, partial: Partial) -> Row:
        """Return a valid row that holds the tuple, and as many new tuples as it can."""
        chosen = dict(partial)
        rows = self.valid & self.grid.where(partial)
        covered = self.times_covered
        for axis in self.axes:
            if axis in chosen:
                continue
            taken = [self.codes[other][value] for other, value in chosen.items()]
            stems = list(map(sum, itertools.combinations(taken, self.strength - 1)))
            repeats = {}  # for each value, how many of the tuples that it would add are covered already
            for value in self.live[axis]:
                code = self.codes[axis][value]
                repeats[value] = sum(stem + code in covered for stem in stems)
            having = self.grid.having[axis]
            best_first = sorted(repeats, key=repeats.__getitem__)
            chosen[axis] = next(value for value in best_first if rows & having[value])
            rows &= having[chosen[axis]]
        return tuple(chosen.get(axis, values[0]) for axis, values in enumerate(self.live))

    def _keys(self, row: Row) -> list[int]:
        codes = [self.codes[axis][row[axis]] for axis in self.axes]
        return list(map(sum, itertools.combinations(codes, self.strength)))

    def _drop_if_redundant(self, row: Row) -> bool:
        keys = self._keys(row)
        if redundant := all(self.times_covered[key] > 1 for key in keys):
            self.times_covered.subtract(keys)
        return redundant
