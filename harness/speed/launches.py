"""Figures with one value for each launch, and their verdicts. Baselines and the order ABBA both use them."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from harness.errors import Findings, HarnessError
from harness.speed.gate import Decision, Estimate, compare_launches
from harness.speed.load import Figures
from harness.speed.measurement import THROUGHPUT, Measurement, Metric, Source, percent

Series = dict[tuple[str, Metric], list[float]]  # by workload and metric


def add_launch(series: Series, workload: str, figures: Figures) -> None:
    for metric, value in figures.items():
        series.setdefault((workload, metric), []).append(float(f"{value:.5g}"))


def measured(workload: str, metric: Metric, values: Sequence[float]) -> Measurement:
    """Return the mean of these launches, not yet compared with anything."""
    return Measurement(workload=workload, metric=metric, value=geometric_mean(values), rounds=len(values))


def judge_launches(
    workload: str, metric: Metric, ours: Sequence[float], theirs: Sequence[float], source: Source, size: float
) -> Measurement:
    """Return the verdict, which allows for how much launches of one build differ."""
    result = measured(workload, metric, ours)
    result.baseline = geometric_mean(theirs)
    result.against = source
    if result.higher_is_better:  # a rate is the inverse of a time
        ours, theirs = theirs, ours
    estimate = compare_launches(ours, theirs)
    return with_verdict(result, estimate, estimate.decide(size), size)


def judge_published(name: str, values: Sequence[float], published: float, size: float) -> Measurement:
    """Return the verdict on the best launch. Nothing says how much the publisher's launches differed."""
    result = measured(name, THROUGHPUT, values)
    result.value = max(values)
    result.baseline = published
    result.against = "published"
    result.slowdown = published / result.value - 1
    result.smallest_slowdown = size
    result.outcome = "failed" if result.slowdown > size else "passed"
    return result


def with_verdict(result: Measurement, estimate: Estimate, outcome: Decision, size: float) -> Measurement:
    result.outcome = outcome
    result.slowdown = estimate.slowdown
    result.interval = estimate.interval
    result.smallest_slowdown = size if outcome == "passed" else max(size, estimate.visible)
    return result


def time_to_start(ours: Sequence[float], theirs: Sequence[float], source: Source) -> Measurement:
    """Return the quickest starts. They are never judged: other cases run meanwhile, and disks have caches."""
    result = Measurement(workload="launch", metric="time to start", value=min(ours), rounds=len(ours))
    if theirs:
        result.baseline = min(theirs)
        result.against = source
    return result


def raise_failures(results: Iterable[Measurement], heading: str) -> None:
    """Raise a finding for each figure that got worse."""
    if findings := [f"{heading} {result}." for result in results if result.outcome == "failed"]:
        raise Findings(findings)


def too_noisy(results: Sequence[Measurement], size: float, advice: str) -> HarnessError:
    """Return the error for figures that neither show a slowdown nor rule it out."""
    visible = max(result.smallest_slowdown or size for result in results)
    lines = [
        f"The host is too noisy to judge speed: a slowdown of {size:.1%} is neither shown nor ruled out. "
        f"This run could see {percent(visible)}. {advice}"
    ]
    return HarnessError("\n  ".join(lines + [str(result) for result in results]))
