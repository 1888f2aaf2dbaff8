"""What a check can ask for."""

from functools import partial
from typing import Any

import pytest

from harness.accuracy.evaluator import AccuracyEvaluator
from harness.accuracy.score import Score
from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.engines.engine import Engine
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.planning.planner import Planner
from harness.plugin.session import planned_runner
from harness.references.choice import Choice
from harness.references.data import Reference
from harness.results.attempt import Attempt
from harness.runner import CaseRun
from harness.selection import REFERENCE, TASKS
from harness.services.deployment import show_progress
from harness.services.server import Server
from harness.speed.against import BuildComparison
from harness.speed.evaluator import SpeedEvaluator
from harness.terminal import Progress

# On each check's item.
CASE_RUN = pytest.StashKey[CaseRun]()
ATTEMPT = pytest.StashKey[Attempt]()

_NEEDS = {"reference_choice": REFERENCE, "accuracy": TASKS}  # what the fixtures below need


def needs_of(item: pytest.Item) -> set[str]:
    """Return what a check needs because of its fixtures, with no marker."""
    return {_NEEDS[name] for name in getattr(item, "fixturenames", ()) if name in _NEEDS}


@pytest.fixture
def case(request: pytest.FixtureRequest) -> Case:
    """The point of the matrix under test."""
    return request.param  # type: ignore[no-any-return]


@pytest.fixture
def case_run(request: pytest.FixtureRequest, case: Case) -> CaseRun:
    """The harness's own state of the case."""
    return request.node.stash[CASE_RUN]  # type: ignore[no-any-return]


@pytest.fixture
def server(case_run: CaseRun) -> Server:
    """The case's running server, shared by all of its checks."""
    return case_run.launch()


@pytest.fixture
def engine(pytestconfig: pytest.Config) -> Engine:
    return planned_runner(pytestconfig).engine


@pytest.fixture
def planner(pytestconfig: pytest.Config) -> Planner:
    return planned_runner(pytestconfig).planner


@pytest.fixture
def tier(pytestconfig: pytest.Config) -> str:
    """`pr`, `nightly` or `weekly`, for a check that does more when it has the time."""
    return str(pytestconfig.option.tier)


@pytest.fixture
def progress(case: Case) -> Progress:
    """A function that shows the user a line while the check runs."""
    return partial(show_progress, case)


@pytest.fixture
def measured(request: pytest.FixtureRequest) -> dict[str, Any]:
    """Figures to keep in the check's record."""
    return _attempt(request.node).measured


@pytest.fixture
def not_judged(request: pytest.FixtureRequest) -> list[str]:
    """What the check could not judge, in a few words each. The verdict names every entry."""
    return _attempt(request.node).not_judged


@pytest.fixture
def scores(request: pytest.FixtureRequest) -> list[Score]:
    """Task scores to keep in the check's record."""
    return _attempt(request.node).scores


def _attempt(item: pytest.Item) -> Attempt:
    return item.stash.setdefault(ATTEMPT, Attempt(item.name))  # a test with no case has none yet


@pytest.fixture
def accuracy(
    case_run: CaseRun, server: Server, progress: Progress, scores: list[Score], not_judged: list[str]
) -> AccuracyEvaluator:
    """An evaluator for the model's tasks on the case's server."""
    config = case_run.runner.config.accuracy(server.case, server.engine)
    other_build = case_run.other.task_metrics if case_run.other else dict
    return AccuracyEvaluator(server, config, progress, scores, not_judged, other_build)


@pytest.fixture
def speed(request: pytest.FixtureRequest, case_run: CaseRun, workloads: Workloads) -> SpeedEvaluator:
    """An evaluator for the case's benchmarks and counters."""
    config = case_run.runner.config.speed(case_run.case, case_run.runner.engine)
    attempt = _attempt(request.node)
    return SpeedEvaluator(case_run.builds, workloads, config, attempt.speed, attempt.not_judged)


@pytest.fixture
def against(request: pytest.FixtureRequest, case_run: CaseRun, workloads: Workloads) -> BuildComparison:
    """Comparisons with the build that --against names."""
    if not case_run.other:
        raise HarnessError('The fixture `against` is for checks that are marked with needs="against".')
    attempt = _attempt(request.node)
    return BuildComparison(case_run.other, workloads, attempt.measured, attempt.speed, attempt.not_judged)


@pytest.fixture
def workloads(case_run: CaseRun, server: Server) -> Workloads:
    """What to send to the server. The checks of a case share the answers."""
    return case_run.choice.workloads_for(server)


@pytest.fixture
def reference_choice(case_run: CaseRun, server: Server) -> Choice:
    """Where the case's reference came from, and whether a better one was lost."""
    return case_run.choice


@pytest.fixture
def oracle(
    server: Server, reference_choice: Choice, measured: dict[str, Any], not_judged: list[str]
) -> LogprobComparator:
    """A comparer of logprobs, within the noise of this model and dtype."""
    return LogprobComparator.of(server, reference_choice.noise, measured, not_judged)


@pytest.fixture
def reference(case_run: CaseRun, workloads: Workloads, oracle: LogprobComparator) -> Reference:
    """What the model should compute. It never comes from the server under test."""
    found = case_run.runner.references.for_check(case_run.choice, workloads, oracle)
    return found or pytest.skip("recorded the first reference; `npu-matrix baseline accept` keeps it")
