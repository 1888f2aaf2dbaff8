"""Each matrix on each chip and release: its grid of cases, and the pairs of values that they exercised."""

import itertools
from dataclasses import dataclass
from functools import cached_property

from harness.results.merged import Entry, Merged, grouped
from harness.results.record import DeclaredAxes
from harness.results.verdict import why_not_exercised

Label = str | int
Value = tuple[str, Label]  # with its axis
Pair = tuple[Value, Value]

_ROW_AXES = ("model", "parallel")


@dataclass(frozen=True)
class PairState:
    state: str  # passed or failed if it was exercised; else missed or impossible
    reason: str


class Coverage:
    def __init__(self, target: str, space: DeclaredAxes, entries: list[Entry]) -> None:
        self.target = target
        self.matrix = space.matrix
        self.entries = entries
        self._impossible = {frozenset([(a, x), (b, y)]): why for a, x, b, y, why in space.impossible}
        self.axes = {axis: dict.fromkeys(labels) for axis, labels in space.axes.items()}
        for entry in entries:
            for axis, label in entry.case.axes.items():
                self.axes.setdefault(axis, {})[label] = None
        self.row_axes = [axis for axis in _ROW_AXES if axis in self.axes]
        self.varied = {axis: list(labels) for axis, labels in self.axes.items() if len(labels) > 1}
        others = [axis for axis in self.varied if axis not in _ROW_AXES]
        self.column_axis = others[0] if others else ""
        self.cell_axes = others[1:]

    def grid(self) -> list[tuple[tuple[Label, ...], list[list[Entry]]]]:
        """For each row that has a case: its labels, and the cases in each column."""
        order = {axis: {label: i for i, label in enumerate(labels)} for axis, labels in self.axes.items()}
        entries = sorted(self.entries, key=lambda e: [order[a].get(e.case.axes.get(a, ""), 0) for a in order])
        rows = grouped(entries, lambda e: tuple(e.case.axes.get(axis, "") for axis in self.row_axes))
        columns = self.varied.get(self.column_axis, [""])
        return [
            (labels, [[e for e in row if e.case.axes.get(self.column_axis, "") == c] for c in columns])
            for labels, row in rows.items()
        ]

    @cached_property
    def pairs(self) -> dict[Pair, PairState]:
        having: dict[Pair, list[Entry]] = {}
        for entry in self.entries:
            values = [(axis, entry.case.axes[axis]) for axis in self.varied if axis in entry.case.axes]
            for pair in itertools.combinations(values, 2):
                having.setdefault(pair, []).append(entry)
        every = (
            ((a, x), (b, y))
            for a, b in itertools.combinations(self.varied, 2)
            for x, y in itertools.product(self.varied[a], self.varied[b])
        )
        return {pair: self._state(pair, having.get(pair, [])) for pair in every}

    def count(self, *states: str) -> int:
        return sum(pair.state in states for pair in self.pairs.values())

    def gaps(self) -> list[tuple[PairState, list[Pair]]]:
        """The pairs that were not exercised, by reason; those that could have been come first."""
        absent = (pair for pair, found in self.pairs.items() if found.state in ("missed", "impossible"))
        gaps = grouped(absent, self.pairs.__getitem__).items()
        return sorted(gaps, key=lambda gap: (gap[0].state != "missed", -len(gap[1])))

    def _state(self, pair: Pair, entries: list[Entry]) -> PairState:
        excuses = [why_not_exercised(entry.case, entry.run) for entry in entries]
        if judged := [entry for entry, excuse in zip(entries, excuses, strict=True) if not excuse]:
            passed = sum(entry.state == "passed" for entry in judged)
            return PairState("passed" if passed else "failed", f"{passed} of {len(judged)} passed")
        if reason := self._impossible.get(frozenset(pair)):
            return PairState("impossible", reason)
        return PairState("missed", excuses[0] if excuses else "no case of this tier or selection has both")


def coverage(merged: Merged) -> list[Coverage]:
    entries = grouped(merged.entries, lambda entry: (entry.target, entry.case.matrix))
    spaces = {key: DeclaredAxes(matrix=key[1], axes={}, impossible=[]) for key in entries}
    for target, runs in merged.targets.items():
        # Of runs that differ in cards, the one that could do the most says what is impossible.
        known = [space for run in runs for space in run.spaces]
        known.sort(key=lambda space: -len(space.impossible))
        spaces |= {(target, space.matrix): space for space in known}
    return [Coverage(key[0], spaces[key], entries[key]) for key in sorted(entries)]
