"""Picks few rows in which every feasible tuple of axis values appears."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

Row = tuple[int, ...]  # for each axis, the index of a value


class Grid:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = tuple(sizes)
        total = math.prod(sizes)
        self.everything = (1 << total) - 1
        self.strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        self.having: list[list[int]] = []  # [axis][value] -> the rows with that value
        for size, stride in zip(sizes, self.strides, strict=True):
            first = int(("0" * stride * (size - 1) + "1" * stride) * (total // (size * stride)), 2)
            self.having.append([first << value * stride for value in range(size)])

    def where(self, values: Iterable[tuple[int, int]]) -> int:
        """The rows with all of these (axis, value) pairs."""
        rows = self.everything
        for axis, value in values:
            rows &= self.having[axis][value]
        return rows

    def any_of(self, axis: int, values: Iterable[int]) -> int:
        rows = 0
        for value in values:
            rows |= self.having[axis][value]
        return rows

    def only(self, row: Row) -> int:
        return 1 << sum(value * stride for value, stride in zip(row, self.strides, strict=True))

    def rows(self, rows: int) -> Iterator[Row]:
        present = (bit == "1" for bit in reversed(f"{rows:b}"))
        return itertools.compress(itertools.product(*map(range, self.sizes)), present)

    def moved(self, rows: int, axis: int, source: int, target: int) -> int:
        """The rows that have ``source`` on this axis, each with ``target`` in its place."""
        stride = self.strides[axis]
        return (rows & self.having[axis][source]) >> source * stride << target * stride

    def first(self, rows: int, preference: Sequence[Sequence[int]]) -> Row:
        """The row that takes the most preferred value on each axis in turn."""
        row = []
        for having, values in zip(self.having, preference, strict=True):
            row.append(next(value for value in values if rows & having[value]))
            rows &= having[row[-1]]
        return tuple(row)


MAX_TUPLES = 300_000

Partial = tuple[tuple[int, int], ...]  # (axis, value) pairs


class TooManyTuples(Exception):
    pass


def cover(
    grid: Grid, valid: int, strength: int, given: Sequence[Row], preference: Sequence[Sequence[int]]
) -> list[Row]:
    """The rows to add to ``given``. Where it makes no difference, a row takes the preferred values."""
    if strength == 0:
        return []
    live = [
        [value for value in values if valid & grid.having[axis][value]]
        for axis, values in enumerate(preference)
    ]
    if strength >= sum(len(values) > 1 for values in live):
        if valid.bit_count() > MAX_TUPLES:  # here each row is one tuple
            raise TooManyTuples
        return sorted(set(grid.rows(valid)) - set(given))
    if _count_tuples([len(values) for values in live if len(values) > 1], strength) > MAX_TUPLES:
        raise TooManyTuples
    return _Greedy(grid, valid, strength, live).rows(given)


def _count_tuples(sizes: Sequence[int], strength: int) -> int:
    counts = [1] + [0] * strength
    for size in sizes:
        counts = [1] + [shorter * size + count for shorter, count in itertools.pairwise(counts)]
    return counts[strength]


class _Greedy:
    """Starts each row from the rarest tuple still missing, and fills it with what covers most."""

    def __init__(self, grid: Grid, valid: int, strength: int, live: list[list[int]]) -> None:
        self.grid, self.valid, self.strength, self.live = grid, valid, strength, live
        self.axes = sorted(
            (a for a, values in enumerate(live) if len(values) > 1), key=lambda a: -len(live[a])
        )
        # A tuple's key is the sum of its values' codes: digits of one mixed-radix number.
        self.codes = [
            [(value + 1) * math.prod(size + 1 for size in grid.sizes[:axis]) for value in range(size)]
            for axis, size in enumerate(grid.sizes)
        ]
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
        """Each tuple that some valid row holds, after the count of such rows."""
        if len(partial) == self.strength:
            yield rows.bit_count(), partial
            return
        for position in range(start, len(self.axes) - self.strength + len(partial) + 1):
            axis = self.axes[position]
            for value in self.live[axis]:
                if narrower := rows & self.grid.having[axis][value]:
                    yield from self._feasible(narrower, (*partial, (axis, value)), position + 1)

    def _complete(self, partial: Partial) -> Row:
        chosen, rows = dict(partial), self.valid & self.grid.where(partial)
        covered = self.times_covered
        for axis in (axis for axis in self.axes if axis not in chosen):
            taken = [self.codes[other][value] for other, value in chosen.items()]
            stems = list(map(sum, itertools.combinations(taken, self.strength - 1)))
            repeats = {
                v: sum(stem + self.codes[axis][v] in covered for stem in stems) for v in self.live[axis]
            }
            having = self.grid.having[axis]
            chosen[axis] = next(v for v in sorted(repeats, key=repeats.__getitem__) if rows & having[v])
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
