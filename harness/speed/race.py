"""Times our build against the other one: in alternating rounds, or in whole launches in the order ABBA."""

import math
import random
import time
from collections.abc import Callable, Sequence

from harness.errors import Findings
from harness.services.deployment import MAIN
from harness.services.endpoint import missing_capabilities
from harness.speed.builds import OTHER, Builds
from harness.speed.config import SpeedConfig
from harness.speed.gate import FEWEST_ROUNDS, PairedGate, trimmed_mean
from harness.speed.launches import (
    Series,
    add_launch,
    judge_launches,
    raise_failures,
    time_to_start,
    too_noisy,
    with_verdict,
)
from harness.speed.load import LoadGenerator, Round
from harness.speed.measurement import Measurement

_MOST_PLACEMENTS = 4  # each costs a launch of both builds
_MOST_ROUNDS_IN_A_LAUNCH = 20  # in the order ABBA, where launches differ more than rounds do
_ROUNDS_FOR_EACH_PASS = 100
_WARM_UP_SEEDS = (-2, -1)
_REPORT_SECONDS = 15

# The other build's first launch has already been timed. The second block is run only if the first is unclear.
_BLOCKS = ((MAIN, MAIN, OTHER), (MAIN, OTHER, OTHER, MAIN))
_LAUNCHES_AT_MOST = 1 + sum(map(len, _BLOCKS))

TimeRound = Callable[[str, Round, int], float]  # given a service, the work and a seed, returns seconds


class Alternation:
    """Lets two running builds take turns, until the gate knows or the time is used."""

    def __init__(self, rounds: Sequence[Round], size: float, seconds: float) -> None:
        self._rounds = {work.name: work for work in rounds}
        groups = {"every workload": list(self._rounds)}
        for work in rounds:
            groups.setdefault(work.phase, []).append(work.name)
        self.gate = PairedGate(self._rounds, groups, size)
        self.placements = 0  # that are done
        self.spent = 0.0  # seconds in rounds
        self._seconds = seconds
        self._seed = 0
        self._chance = random.Random()

    @property
    def finished(self) -> bool:
        if self.placements < 2:
            return False
        exhausted = self.spent >= self._seconds or self.placements == _MOST_PLACEMENTS
        return exhausted or self.gate.decide() != "undecided"

    @property
    def placement(self) -> int:
        return self.placements % 2

    def run_placement(self, time_round: TimeRound) -> None:
        """Time rounds until the builds should swap cards, or stop."""
        self._run_rounds(time_round, self._seconds if self.placements else self._seconds / 2)
        self.placements += 1

    def _run_rounds(self, time_round: TimeRound, limit: float) -> None:
        while wanted := self.gate.wanted(self.placement):
            # The more rounds there are, the longer a look at them takes, and the less one more changes.
            for name in wanted * (1 + self._seed // _ROUNDS_FOR_EACH_PASS):
                if self.spent >= limit and not self.gate.lacking(self.placement):
                    return
                self._run_round(name, time_round)

    def _run_round(self, name: str, time_round: TimeRound) -> None:
        seconds = {}
        for service in self._chance.sample((MAIN, OTHER), 2):  # the first can disturb the second
            seconds[service] = time_round(service, self._rounds[name], self._seed)
        self.gate.add(name, self.placement, seconds[MAIN], seconds[OTHER])
        self.spent += seconds[MAIN] + seconds[OTHER]
        self._seed += 1

    def results(self) -> list[Measurement]:
        slower = [name for worst in self.gate.failures()[:1] for name in self.gate.members(worst)]
        results = []
        for name in self._rounds:
            outcome = self.gate.decision(name)
            if outcome == "undecided" and name in slower:  # its group shows what it cannot show alone
                outcome = "failed"
            estimate, ours = self.gate.estimate(name), 1000 * self.gate.our_seconds(name)
            result = Measurement(workload=name, metric="time of a round", value=ours, against="other build")
            result.baseline = ours / math.exp(estimate.mean)
            result.rounds = self.gate.rounds(name)
            results.append(with_verdict(result, estimate, outcome, self.gate.size))
        return results

    def finding(self) -> str | None:
        """Return the message that names what is slower, if anything is."""
        if self.gate.decide() != "failed":
            return None
        name = self.gate.failures()[0]
        estimate = self.gate.estimate(name)
        low, high = estimate.interval
        headline = (
            f"Slower than the other build in {name}: by {estimate.slowdown:.1%} ({low:.1%} to {high:.1%})."
        )
        return "\n  ".join([headline, *map(str, self.results())])


class Race:
    """The timing of one case on both builds, with the launches that it takes."""

    def __init__(self, builds: Builds, load: LoadGenerator, config: SpeedConfig) -> None:
        self._builds = builds
        self._load = load
        self._config = config
        self._series: dict[str, Series] = {MAIN: {}, OTHER: {}}
        self._reported = time.monotonic()

    def time_launch(self, service: str) -> None:
        """Time a build that runs by itself."""
        rounds = self._load.rounds()
        logs: dict[Round, list[float]] = {work: [] for work in rounds}
        with self._builds.alone():
            self._warm_up(service)
            deadline = time.monotonic() + self._config.seconds / _LAUNCHES_AT_MOST
            for seed in range(_MOST_ROUNDS_IN_A_LAUNCH):
                if seed >= FEWEST_ROUNDS and time.monotonic() > deadline:
                    break
                for work in rounds:
                    logs[work].append(math.log(self._time_round(service, work, seed)))
        for work in rounds:
            milliseconds = 1000 * math.exp(trimmed_mean(logs[work]).mean)
            add_launch(self._series[service], work.name, {"time of a round": milliseconds})
        self._run_benchmarks(service)

    def judge(self, results: list[Measurement], not_judged: list[str]) -> None:
        """Add the figures to `results`. Fail if ours is slower, and raise HarnessError if unclear."""
        finding, figures = None, []
        if self._builds.fit_together:
            alternation = self._alternate()
            finding, figures = alternation.finding(), alternation.results()
        else:
            self._launch_in_turn()
        by_launch = self._judge_launches()
        figures += by_launch
        starts = self._builds.seconds_to_start
        figures.append(time_to_start(starts[MAIN], starts[OTHER], "other build"))
        results += figures
        for result in figures:
            self._builds.progress(str(result))

        if self._builds.case.benchmarks and "streaming" in missing_capabilities(self._builds.case):
            not_judged.append("benchmarks: the server does not stream")
        if finding:
            slower = [f"Slower. {result}." for result in by_launch if result.outcome == "failed"]
            raise Findings([finding, *slower])
        raise_failures(by_launch, "Slower.")
        if unclear := _undecided_rounds(figures):
            advice = "Use a quieter host, or raise --speed-seconds or --slowdown."
            raise too_noisy(unclear, self._config.slowdown, advice)
        for result in figures:
            if result.outcome == "undecided":
                not_judged.append(f"benchmark {result.workload}: {result.metric} is too noisy")

    def _alternate(self) -> Alternation:
        alternation = Alternation(self._load.rounds(), self._config.slowdown, self._config.seconds)
        while not alternation.finished:
            if alternation.placements:
                self._builds.progress("the builds swap cards, since one card may be slower")
                self._builds.stop()
            for service in (MAIN, OTHER):
                self._builds.server(service, alternation.placement)
            with self._builds.alone():
                self._warm_up(MAIN)
                self._warm_up(OTHER)
                alternation.run_placement(self._time_round)
            self._run_benchmarks(MAIN)
            self._run_benchmarks(OTHER)
        return alternation

    def _launch_in_turn(self) -> None:
        for block in _BLOCKS:
            for service in block:
                self._builds.progress(f"timing {'our' if service == MAIN else 'the other'} build by itself")
                self._builds.server(service)
                self.time_launch(service)
                self._builds.stop()
            results = self._judge_launches()
            if any(result.outcome == "failed" for result in results) or not _undecided_rounds(results):
                return

    def _judge_launches(self) -> list[Measurement]:
        results = []
        for key, ours in self._series[MAIN].items():
            theirs = self._series[OTHER].get(key, [])
            if min(len(ours), len(theirs)) >= 2:  # an answer that comes in one piece has no time per token
                results.append(judge_launches(*key, ours, theirs, "other build", self._config.slowdown))
        return results

    def _run_benchmarks(self, service: str) -> None:
        if "streaming" not in self._builds.server(service).capabilities:
            return
        for benchmark in self._builds.case.benchmarks:
            with self._builds.alone(), self._builds.using(service):
                figures = self._load.benchmark(self._builds.server(service), benchmark)
            add_launch(self._series[service], benchmark.name, figures)

    def _warm_up(self, service: str) -> None:
        for seed in _WARM_UP_SEEDS:
            for work in self._load.rounds():
                self._time_round(service, work, seed)

    def _time_round(self, service: str, work: Round, seed: int) -> float:
        if time.monotonic() > self._reported + _REPORT_SECONDS:
            self._reported = time.monotonic()
            self._builds.progress(f"timing {work.name}")
        with self._builds.using(service):
            return self._load.time_round(self._builds.server(service), work, seed)


def _undecided_rounds(results: Sequence[Measurement]) -> list[Measurement]:
    return [each for each in results if each.outcome == "undecided" and each.metric == "time of a round"]
