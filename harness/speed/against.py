"""`--against`: what the other build does with a case, and the checks that hold our build to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from harness.accuracy.evaluator import TaskMetrics
from harness.checks import text
from harness.checks.client import Completion, Tokens
from harness.checks.label import check_label
from harness.checks.logprobs import LogprobComparator
from harness.checks.reference import compare_document, measure_noise, scored_positions
from harness.checks.workloads import Workloads
from harness.errors import Findings, HarnessError
from harness.references.acceptance import common_start
from harness.services.server import Server
from harness.speed.builds import OTHER, Builds, OtherBuildError
from harness.speed.config import SpeedConfig
from harness.speed.counters import Counts, compare_counts, count_work, fixed_prompts
from harness.speed.launches import raise_failures
from harness.speed.load import LoadGenerator
from harness.speed.measurement import Measurement
from harness.speed.race import Race

_ANSWERS = 8
_ANSWER_TOKENS = 32
_THEIRS = "the other build's"

ScoreTasks = Callable[[Server], TaskMetrics]
T = TypeVar("T")


@dataclass(frozen=True)
class _Logprobs:
    noise: float
    document: Tokens
    by_position: dict[int, float]
    answers: list[Completion]


class OtherBuild:
    """Runs a case on the other build before ours starts, since the cards may not hold both.

    What goes wrong there is kept for the checks that compare, so the case's other checks still run.
    """

    def __init__(self, builds: Builds, config: SpeedConfig) -> None:
        self.builds = builds
        self.config = config
        self.notes: list[str] = []
        self.logprobs: _Logprobs | None = None
        self.queue: list[Tokens] = []
        self.counts: Counts | None = None
        self.tasks: TaskMetrics | None = None
        self.race: Race | None = None
        self._problem = (
            "The other build was not measured for this check. It needs `logprobs`, `metrics` or `timing`."
        )

    def measure(self, score_tasks: ScoreTasks, *, timed: bool) -> None:
        """Start it and keep its figures. It stays up only if it will take turns with ours."""
        self.builds.progress("starting the other build")
        try:
            with self.builds.using(OTHER):
                self._measure(Workloads(self.builds.server(OTHER)), timed, score_tasks)
        except OtherBuildError as error:
            self._problem = str(error)
        if not (self.race and self.builds.fit_together):
            self.builds.stop(OTHER)

    def task_metrics(self) -> TaskMetrics:
        return self.require(self.tasks)

    def require(self, figures: T | None) -> T:
        """Return the figures, or raise HarnessError with the reason why there are none."""
        if figures is None:
            raise HarnessError(self._problem)
        return figures

    def _measure(self, workloads: Workloads, timed: bool, score_tasks: ScoreTasks) -> None:
        server = workloads.server
        try:
            check_label(workloads)
        except Findings as mismatch:  # ours may be the fix for that
            self.notes.append("the other build does not match the case's label")
            self.builds.progress(f"in the other build: {mismatch}")
        if "logprobs" in server.capabilities:
            self.logprobs = _measure_logprobs(workloads)
        if "metrics" in server.capabilities:
            self.queue = fixed_prompts(workloads)
            self.counts = count_work(workloads, self.queue)
        self.tasks = score_tasks(server)
        if timed:
            race = Race(self.builds, LoadGenerator(workloads), self.config)
            if not self.builds.fit_together:
                race.time_launch(OTHER)
            self.race = race


def _measure_logprobs(workloads: Workloads) -> _Logprobs:
    positions = scored_positions(len(workloads.document))
    by_position = dict(zip(positions, workloads.score_document(positions), strict=True))
    length = min(_ANSWER_TOKENS, len(workloads.document) // 2)
    answers = workloads.client.generate(text.openings(_ANSWERS), length, workloads.ranks[0])
    return _Logprobs(measure_noise(workloads), workloads.document, by_position, answers)


class BuildComparison:
    """The `against` fixture. It adds to the check's `measured`, `results` and `not_judged`."""

    def __init__(
        self,
        other: OtherBuild,
        workloads: Workloads,
        measured: dict[str, Any],
        results: list[Measurement],
        not_judged: list[str],
    ) -> None:
        self._other = other
        self._workloads = workloads
        self._measured = measured
        self._results = results
        self._not_judged = not_judged
        not_judged += other.notes

    def check_logprobs(self) -> None:
        """Fail if prefill or decode gives other logprobs than the other build, beyond that build's noise."""
        theirs = self._other.require(self._other.logprobs)
        client, rank = self._workloads.client, self._workloads.ranks[0]
        oracle = LogprobComparator.of(client.server, theirs.noise, self._measured, self._not_judged)
        self._measured["noise"] = oracle.noise

        positions = [each for each in theirs.by_position if each < len(self._workloads.document)]
        seen = dict(zip(positions, client.score(theirs.document, positions, rank), strict=True))
        diff, advice = compare_document(oracle, seen, theirs.by_position)
        oracle.require_close(diff, "the document", _THEIRS, advice)

        prompts = [answer.prompt for answer in theirs.answers]
        ours: list[float] = []
        expected: list[float] = []
        answers = client.generate(prompts, len(theirs.answers[0].tokens), rank)
        for answer, twin in zip(answers, theirs.answers, strict=True):
            # Rounding may pick another token at some point. Later logprobs then have another context.
            length = common_start(answer.tokens, twin.tokens) + 1
            ours += answer.logprobs[:length]
            expected += twin.logprobs[:length]
        advice = "The document agrees, so decode steps look wrong."
        oracle.require_close(oracle.diff(ours, expected), "generated tokens", _THEIRS, advice)

    def check_counters(self) -> None:
        """Fail if our build does more work for a fixed queue, or has a smaller KV cache."""
        theirs = self._other.require(self._other.counts)
        ours = count_work(self._workloads, self._other.queue)
        self._results += compare_counts(ours, theirs, "other build", self._other.config.slowdown)
        self._not_judged += ours.unmatched(theirs)
        raise_failures(self._results, "A counter got worse.")

    def check_speed(self) -> None:
        """Fail if our build is slower. Raise HarnessError if the host is too noisy to tell."""
        race = self._other.require(self._other.race)
        try:
            race.judge(self._results, self._not_judged)
        finally:
            self._other.builds.stop(OTHER)
