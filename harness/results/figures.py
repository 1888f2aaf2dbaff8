"""A run's accuracy and speed, arranged by model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import geometric_mean

from harness.accuracy.score import Score
from harness.results.history import History
from harness.results.merged import Entry, Merged, grouped
from harness.speed.measurement import Measurement


def higher_is_better(score: Score) -> bool:
    """Return False for a metric such as perplexity, whose limit is above its baseline."""
    return score.threshold is None or score.baseline is None or score.threshold <= score.baseline


def _change(score: Score) -> float | None:
    return None if score.baseline is None else score.score - score.baseline


@dataclass(frozen=True)
class ScoreRow:
    """One score of one case."""

    entry: Entry
    score: Score
    earlier: Score | None  # the same, when the case last ran

    @property
    def change(self) -> float | None:
        return _change(self.score)

    @property
    def earlier_change(self) -> float | None:
        return _change(self.earlier) if self.earlier else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Return the interval within -1 to 1, which the records of 0.1.0 can exceed."""
        if not self.score.interval:
            return None
        return max(-1.0, self.score.interval[0]), min(1.0, self.score.interval[1])

    @property
    def state(self) -> str:
        """Return "lower" for a score that passed though its whole interval is below zero."""
        if not self.score.passed:
            return "failed"
        if self.change is None or self.score.recorded:
            return "skipped"
        if self.interval and self.interval[1] < 0:
            return "lower"
        return "passed"

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """Return a key that sorts the worst first."""
        gain = math.inf
        if self.change is not None:
            gain = self.change if higher_is_better(self.score) else -self.change
        return self.state != "failed", self.state != "lower", gain


def score_rows(history: History) -> list[ScoreRow]:
    """Return every score of the run, the worst first."""
    rows = []
    for entry, case in history.cases.items():
        earlier = _scores(case.previous) if case.previous else {}
        for key, score in _scores(entry).items():
            rows.append(ScoreRow(entry, score, earlier.get(key)))
    return sorted(rows, key=lambda row: row.rank)


def _scores(entry: Entry) -> dict[tuple[object, ...], Score]:
    scores: dict[tuple[object, ...], Score] = {}
    for check in entry.case.checks:
        for key, same in grouped(check.scores, lambda s: (s.task, s.metric, s.against)).items():
            for number, score in enumerate(same):
                scores[(check.name, *key, number)] = score
    return scores


@dataclass(frozen=True)
class Effect:
    """What one value of an axis does, from pairs of cases that differ in that axis alone."""

    axis: str
    label: str | int
    reference: str | int  # the value that it is compared with
    pairs: int
    changes: dict[str, float]  # by metric, as a share of the reference's figure


class SpeedTable:
    """One workload on the cases of one model, matrix and chip."""

    def __init__(self, workload: str, figures: Sequence[tuple[Entry, Measurement]]) -> None:
        self.workload = workload
        self.first = figures[0][0]
        self.metrics: dict[str, Measurement] = {}  # with an example of each
        self.rows: dict[Entry, dict[str, Measurement]] = defaultdict(dict)
        for entry, figure in figures:
            self.metrics.setdefault(figure.metric, figure)
            # A figure that is judged twice, as against a baseline and another build, shows its failure.
            if figure.metric not in self.rows[entry] or figure.outcome == "failed":
                self.rows[entry][figure.metric] = figure
        self.failed = any(figure.outcome == "failed" for _, figure in figures)

    @cached_property
    def varied(self) -> dict[str, list[str | int]]:
        """Return the axes in which its cases differ, with their values in the matrix's order."""
        declared: dict[str, list[str | int]] = {}
        for space in self.first.run.spaces:
            if space.matrix == self.first.case.matrix:
                declared = space.axes
        varied = {}
        for axis in self.first.case.axes:
            used = [entry.case.axes.get(axis, "") for entry in self.rows]
            labels = [label for label in dict.fromkeys([*declared.get(axis, []), *used]) if label in used]
            if len(labels) > 1:
                varied[axis] = labels
        return varied

    @property
    def entries(self) -> list[Entry]:
        """Return its cases in the matrix's order, after those that were too slow."""

        def place(entry: Entry) -> tuple[bool, list[int]]:
            passed = all(figure.outcome != "failed" for figure in self.rows[entry].values())
            return passed, [
                labels.index(entry.case.axes.get(axis, "")) for axis, labels in self.varied.items()
            ]

        return sorted(self.rows, key=place)

    def largest(self, metric: str) -> float:
        return max(row[metric].value for row in self.rows.values() if metric in row)

    @cached_property
    def effects(self) -> list[Effect]:
        """Return the effect of each value against its axis's first, where some two cases allow it."""
        effects = []
        by_axes = {frozenset(entry.case.axes.items()): row for entry, row in self.rows.items()}
        for axis, (reference, *labels) in self.varied.items():
            for label in labels:
                pairs = []
                for entry, row in self.rows.items():
                    twin = by_axes.get(frozenset({**entry.case.axes, axis: reference}.items()))
                    if twin and entry.case.axes.get(axis) == label:
                        pairs.append((row, twin))
                if changes := _mean_changes(pairs):
                    effects.append(Effect(axis, label, reference, len(pairs), changes))
        return effects


def _mean_changes(pairs: Sequence[tuple[dict[str, Measurement], dict[str, Measurement]]]) -> dict[str, float]:
    ratios = defaultdict(list)
    for row, twin in pairs:
        for metric, figure in row.items():
            if metric in twin and 0 < figure.value < math.inf and 0 < twin[metric].value < math.inf:
                ratios[metric].append(figure.value / twin[metric].value)
    return {metric: geometric_mean(values) - 1 for metric, values in ratios.items()}


def speed_figures(merged: Merged) -> list[tuple[Entry, Measurement]]:
    """Return every figure of speed: the failed first, then by the size of the slowdown."""
    figures = []
    for entry in merged.entries:
        for check in entry.case.checks:
            figures += [(entry, figure) for figure in check.speed]
    return sorted(figures, key=lambda pair: _worst_first(pair[1]))


def _worst_first(figure: Measurement) -> tuple[bool, bool, float]:
    return figure.outcome != "failed", figure.baseline is None, -(figure.slowdown or 0)


def speed_tables(merged: Merged) -> list[SpeedTable]:
    """Return a table for each workload, those with a failure first."""
    figures = defaultdict(list)
    for entry in merged.entries:
        for check in entry.case.checks:
            for figure in check.speed:
                figures[entry.model, entry.target, entry.case.matrix, figure.workload].append((entry, figure))
    tables = [SpeedTable(key[-1], same) for key, same in figures.items()]
    return sorted(tables, key=lambda table: not table.failed)
