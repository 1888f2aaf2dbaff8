"""Compares a recorded speed baseline with the one that it would replace."""

from collections.abc import Iterator
from pathlib import Path

from harness.speed.baselines import SpeedBaseline, find_speed_baseline
from harness.speed.config import DEFAULT_SLOWDOWN
from harness.speed.counters import compare_counts
from harness.speed.launches import judge_launches, judge_published, measured
from harness.speed.measurement import THROUGHPUT, Measurement


def speed_changes(new: SpeedBaseline, folder: Path) -> Iterator[tuple[Measurement, bool]]:
    """Yield each new figure beside the old or the published one, and whether it needs --allow-lower."""
    old = find_speed_baseline(new.key, folder)
    if new.counts:
        before = old.counts if old and old.counts and old.counts.prompts == new.counts.prompts else None
        for result in compare_counts(new.counts, before, "baseline", DEFAULT_SLOWDOWN):
            yield result, result.outcome == "failed"
    for recorded in new.benchmarks:
        benchmark = recorded.benchmark
        earlier = old.find(benchmark.name) if old else None
        for metric, values in recorded.launches.items():
            if earlier and earlier.benchmark.same_work(benchmark) and metric in earlier.launches:
                theirs = earlier.launches[metric]
                result = judge_launches(benchmark.name, metric, values, theirs, "baseline", DEFAULT_SLOWDOWN)
            elif benchmark.published and metric == THROUGHPUT:
                result = judge_published(benchmark.name, values, benchmark.published, DEFAULT_SLOWDOWN)
            else:
                result = measured(benchmark.name, metric, values)
            # Small losses count too, or a few recordings in a row could hide a large one.
            significant = result.interval is None or result.interval[0] > 0
            yield result, (result.slowdown or 0) > 0 and (significant or result.outcome != "passed")
