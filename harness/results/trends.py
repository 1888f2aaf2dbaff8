"""Each model's accuracy and speed from run to run, and the slow drifts among them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from harness.results import drift
from harness.results.figures import higher_is_better
from harness.results.history import History
from harness.results.merged import Entry

# A drift must be at least this large over all runs: half a point of accuracy, or 2% of speed.
_SMALLEST_SCORE_DRIFT = 0.005
_SMALLEST_SPEED_DRIFT = 0.02

Series = dict[str, dict[int, float]]  # by case ID, then by the run's place in the history


class Measure(NamedTuple):
    """What a series follows."""

    name: str
    higher_is_better: bool
    speed: bool  # then its values are logarithms; else they are scores minus their baselines
    unit: str = ""


@dataclass(eq=False)
class Trend:
    """One measure of a model or of a single case."""

    model: str
    target: str
    measure: Measure
    cases: Series
    drifts: bool = False

    @property
    def subject(self) -> str:
        """Return the model's name, or the case's ID if there is only one."""
        first, *others = self.cases
        return self.model if others else first

    @cached_property
    def points(self) -> dict[int, float]:
        """Return one value for each run, since the cases of a night share its noise.

        Each case counts by its distance from its own mean, so a slow case that joins moves nothing.
        """
        means = []
        distances = defaultdict(list)
        for values in self.cases.values():
            means.append(fmean(values.values()))
            for run, value in values.items():
                distances[run].append(value - means[-1])
        return {run: fmean(means) + fmean(distances[run]) for run in sorted(distances)}

    @cached_property
    def change(self) -> float:
        """Return the fitted change over all runs: of the score, or as a share of the speed."""
        change = drift.fitted_change(list(self.points.values()))
        return math.expm1(change) if self.measure.speed else change

    @property
    def change_text(self) -> str:
        return f"{self.change:+.1%}" if self.measure.speed else f"{self.change:+.3f}"

    def shown(self, value: float) -> str:
        if self.measure.speed:
            return f"{float(f'{math.exp(value):.4g}'):,.12g} {self.measure.unit}".strip()
        return f"{value:+.3f}"

    def heights(self) -> dict[int, float]:
        """Return each point's height from 0 to 1. Noise stays small: the scale has a least span."""
        low, high = min(self.points.values()), max(self.points.values())
        span = max(high - low, 4 * self._smallest_drift)
        return {run: 0.5 + (value - (low + high) / 2) / span for run, value in self.points.items()}

    def gets_worse(self, level: float) -> bool:
        """Return whether it worsens by enough to matter, and more steadily than chance allows."""
        sign = 1 if self.measure.higher_is_better else -1
        if -sign * self.change < self._smallest_drift:
            return False
        return drift.chance_of_fall([sign * value for value in self.points.values()]) <= level

    @property
    def _smallest_drift(self) -> float:
        return _SMALLEST_SPEED_DRIFT if self.measure.speed else _SMALLEST_SCORE_DRIFT


def flag_drifts(models: Sequence[Trend]) -> list[Trend]:
    """Set `drifts` on the models' trends. Return them, and each case that drifts while its model does not."""
    trends = list(models)
    single_cases = sum(len(model.cases) for model in models if len(model.cases) > 1)
    for model in models:
        model.drifts = model.gets_worse(_level(len(models)))
        if model.drifts or len(model.cases) == 1:
            continue
        for case_id, values in model.cases.items():
            trend = Trend(model.model, model.target, model.measure, {case_id: values}, drifts=True)
            if trend.gets_worse(_level(single_cases)):
                trends.append(trend)
    return trends


def runs_needed(trends: Sequence[Trend]) -> int:
    """Return the fewest runs in which one of these models could be flagged."""
    models = {(trend.model, trend.target, trend.measure) for trend in trends}
    return drift.fewest_runs(_level(max(1, len(models))))


def _level(series: int) -> float:
    # Bonferroni: the models' series share one half of the false alarms, and the cases' the other.
    return drift.FALSE_ALARMS / 2 / series


def find_trends(history: History) -> list[Trend]:
    """Return the trend of each measure that a case of this run had in two runs or more."""
    trends: dict[tuple[str, str, Measure], Trend] = {}
    for entry, case in history.cases.items():
        series: dict[Measure, dict[int, float]] = defaultdict(dict)
        for run, then in enumerate(case.entries):
            if then:
                for measure, value in _values(then):
                    series[measure][run] = value
        for measure, values in series.items():
            if len(values) > 1 and all(map(math.isfinite, values.values())):
                key = (entry.model, entry.target, measure)
                trends.setdefault(key, Trend(*key, cases={})).cases[entry.case.id] = values
    return flag_drifts(list(trends.values()))


def _values(entry: Entry) -> Iterator[tuple[Measure, float]]:
    for check in entry.case.checks:
        for score in check.scores:
            # The gate stops early, so only the change on the same items compares from run to run.
            if score.baseline is not None and score.against in (None, "baseline", "published"):
                name = f"{score.task}: {score.metric} against {score.against or 'baseline'}"
                yield Measure(name, higher_is_better(score), speed=False), score.score - score.baseline
        for figure in check.speed:
            if figure.value > 0:
                name = f"{figure.workload}: {figure.metric}"
                measure = Measure(name, figure.higher_is_better, speed=True, unit=figure.unit)
                yield measure, math.log(figure.value)
