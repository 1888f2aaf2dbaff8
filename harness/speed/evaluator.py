"""Measures a case's benchmarks and counters, and records them or judges them against its baselines."""

import time
from collections.abc import Sequence
from pathlib import Path

from harness.checks.workloads import Workloads
from harness.errors import HarnessError
from harness.matrix.benchmarks import Benchmark
from harness.matrix.case import Case
from harness.services.deployment import MAIN
from harness.speed.baselines import Kind, RecordedBenchmark, SpeedBaseline, SpeedKey, find_speed_baseline
from harness.speed.builds import Builds
from harness.speed.config import SpeedConfig
from harness.speed.counters import compare_counts, count_work, fixed_prompts
from harness.speed.launches import (
    Series,
    add_launch,
    judge_launches,
    judge_published,
    measured,
    raise_failures,
    time_to_start,
    too_noisy,
)
from harness.speed.load import LoadGenerator, OutsideLoad
from harness.speed.measurement import THROUGHPUT, Measurement

LAUNCHES = 3  # that a baseline has, and the most that a verdict uses
_BUSY_HOST = 0.25  # the share of the cores that other programs may use


def load_baseline(kind: Kind, case: Case, config: SpeedConfig) -> SpeedBaseline | None:
    """Return the baseline to judge by, if there is one. Raise HarnessError if it is of other work."""
    key = SpeedKey.of(kind, case, config.chip)
    baseline = None if config.recording else find_speed_baseline(key, config.baselines)
    if baseline is None:
        return None
    if baseline.key != key:
        raise _stale("the case's settings", key, config)
    for benchmark in case.benchmarks:
        recorded = baseline.find(benchmark.name)
        if recorded and not recorded.benchmark.same_work(benchmark):
            raise _stale(f"the requests of the benchmark {benchmark.name}", key, config)
    return baseline


def _stale(changed: str, key: SpeedKey, config: SpeedConfig) -> HarnessError:
    return HarnessError(
        f"{changed} changed since {config.baselines / key.path} was recorded, so the figures cannot be "
        f"compared. If that was meant, record it again:\n{config.how_to_record}"
    )


class SpeedEvaluator:
    """The `speed` fixture. It adds to `results` and `not_judged`, which go into the check's record."""

    def __init__(
        self,
        builds: Builds,
        workloads: Workloads,
        config: SpeedConfig,
        results: list[Measurement],
        not_judged: list[str],
    ) -> None:
        self._builds = builds
        self._case = builds.case
        self._workloads = workloads
        self.config = config
        self._results = results
        self._not_judged = not_judged
        self._series: Series = {}
        self._outside_load: dict[str, float] = {}  # by benchmark: the most in any launch

    @property
    def awaits_baseline(self) -> bool:
        """Return whether the check only measured, for lack of anything to compare with."""
        return not self.config.recording and all(each.outcome == "not judged" for each in self._results)

    def check_counters(self) -> None:
        """Fail if a fixed queue takes more work than in the baseline, or the KV cache is smaller."""
        baseline = load_baseline("counters", self._case, self.config)
        expected = baseline.counts if baseline else None
        counts = count_work(self._workloads, fixed_prompts(self._workloads))
        if baseline and expected and expected.prompts != counts.prompts:
            raise _stale("the server's limits or its tokenizer", baseline.key, self.config)
        results = list(compare_counts(counts, expected, "baseline", self.config.slowdown))
        if self.config.recording:
            self._offer(self._new_baseline("counters").model_copy(update={"counts": counts}), results)
        elif not expected:
            self._not_judged.append("counters: no baseline")
        else:
            self._not_judged += counts.unmatched(expected)
        self._keep(results)
        raise_failures(results, "A counter got worse.")

    def check_benchmarks(self) -> None:
        """Fail if a benchmark is slower than its baseline, or else than its published figure."""
        if self.config.recording:
            self._record_benchmarks()
            return
        baseline = load_baseline("benchmarks", self._case, self.config)
        by_benchmark: dict[str, list[Measurement]] = {}
        unsettled = self._case.benchmarks
        for launch in range(LAUNCHES):
            self._measure(unsettled, launch)
            for benchmark in unsettled:
                by_benchmark[benchmark.name] = self._judge(benchmark, baseline)
            unsettled = [each for each in unsettled if self._needs_a_launch(by_benchmark[each.name])]
            if not unsettled:
                break
        results = [result for each in by_benchmark.values() for result in each]
        self._keep(results)
        if starts := self._builds.seconds_to_start[MAIN]:
            self._keep([time_to_start(starts, baseline.seconds_to_start if baseline else [], "baseline")])
        self._conclude(results)

    def _measure(self, benchmarks: Sequence[Benchmark], launch: int) -> None:
        load = LoadGenerator(self._workloads)
        if launch:
            self._builds.progress(
                f"launch {launch + 1} of at most {LAUNCHES}, for the spread between launches"
            )
            self._builds.stop()
        server = self._builds.server(MAIN)
        for benchmark in benchmarks:
            with self._builds.alone():
                self._builds.progress(f"running the benchmark {benchmark.name}")
                outside = OutsideLoad(server)
                add_launch(self._series, benchmark.name, load.benchmark(server, benchmark))
                share = max(outside.share(), self._outside_load.get(benchmark.name, 0))
            self._outside_load[benchmark.name] = share

    def _judge(self, benchmark: Benchmark, baseline: SpeedBaseline | None) -> list[Measurement]:
        recorded = baseline.find(benchmark.name) if baseline else None
        size, results = self.config.slowdown, []
        for (name, metric), values in self._series.items():
            if name != benchmark.name:
                continue
            if recorded and metric in recorded.launches:
                results.append(
                    judge_launches(name, metric, values, recorded.launches[metric], "baseline", size)
                )
            elif benchmark.published and metric == THROUGHPUT:
                results.append(judge_published(name, values, benchmark.published, size))
            else:
                results.append(measured(name, metric, values))
        return results

    def _needs_a_launch(self, results: Sequence[Measurement]) -> bool:
        """Return whether a figure is in doubt. One launch alone never fails a case."""
        for result in results:
            if result.outcome == "failed" and (result.rounds == 1 or result.against == "published"):
                return True
            looks_slower = (result.slowdown or 0) > self.config.slowdown
            if result.outcome == "undecided" and (result.metric == THROUGHPUT or looks_slower):
                return True
        return False

    def _conclude(self, results: Sequence[Measurement]) -> None:
        # A busy host only slows a server, so a pass stands, and a failure proves nothing.
        busy = [each for each in results if each.outcome == "failed" and self._was_busy(each.workload)]
        for result in busy:
            result.outcome = "undecided"
        raise_failures(results, "Slower.")
        if busy:
            raise self._busy_error(busy[0].workload, f"judge speed. {busy[0]}")
        undecided = [result for result in results if result.outcome == "undecided"]
        if any(result.metric == THROUGHPUT for result in undecided):
            advice = "Launches differ too much. Record on a quieter host, or raise --slowdown."
            raise too_noisy(undecided, self.config.slowdown, advice)
        for result in results:
            if result.outcome == "undecided":
                self._not_judged.append(f"benchmark {result.workload}: {result.metric} is too noisy")
            elif result.outcome == "not judged" and result.metric == THROUGHPUT:
                self._not_judged.append(f"benchmark {result.workload}: no baseline")

    def _was_busy(self, benchmark: str) -> bool:
        return self._outside_load[benchmark] > _BUSY_HOST

    def _busy_error(self, benchmark: str, purpose: str) -> HarnessError:
        return HarnessError(
            f"The host is too noisy to {purpose}.\nOther programs used {self._outside_load[benchmark]:.0%} "
            f"of the cores during the benchmark {benchmark}, and the limit is {_BUSY_HOST:.0%}."
        )

    def _record_benchmarks(self) -> None:
        for launch in range(LAUNCHES):
            self._measure(self._case.benchmarks, launch)
            for name in filter(self._was_busy, self._outside_load):
                raise self._busy_error(name, "record speed")
        recorded, results = [], []
        for benchmark in self._case.benchmarks:
            launches = {key[1]: values for key, values in self._series.items() if key[0] == benchmark.name}
            recorded.append(RecordedBenchmark(benchmark=benchmark, launches=launches))
            results += [measured(benchmark.name, metric, values) for metric, values in launches.items()]
        starts = self._builds.seconds_to_start[MAIN]
        results.append(time_to_start(starts, [], "baseline"))
        figures = {"benchmarks": recorded, "seconds_to_start": starts}
        self._offer(self._new_baseline("benchmarks").model_copy(update=figures), results)
        self._keep(results)

    def _new_baseline(self, kind: Kind) -> SpeedBaseline:
        provenance = {"date": time.strftime("%Y-%m-%d", time.gmtime())}
        provenance |= self._workloads.server.engine.describe()
        return SpeedBaseline(key=SpeedKey.of(kind, self._case, self.config.chip), recorded=provenance)

    def _offer(self, baseline: SpeedBaseline, results: Sequence[Measurement]) -> None:
        """Leave the baseline in the case's folder, for `baseline accept`."""
        candidate = Path("recorded", baseline.key.path)
        baseline.save(self._workloads.server.folder / candidate)
        for result in results:
            result.recorded = str(candidate)

    def _keep(self, results: Sequence[Measurement]) -> None:
        self._results += results
        for result in results:
            self._builds.progress(str(result))
