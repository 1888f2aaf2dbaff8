"""Starts as many xdist workers as the selected cases can use, once the controller has collected."""

import ctypes
import signal
from collections.abc import Generator

import pytest

from harness.cards.durations import Durations
from harness.cards.packing import Job, best_order, most_at_once
from harness.plugin import internals
from harness.plugin.internals import EndOfCase
from harness.plugin.leasing import GRANTS, dispatcher, taking_grants
from harness.plugin.state import RunState, case_of, refusing, runs_tests, state
from harness.results.record import Run
from harness.results.verdict import full_durations

_PR_SET_PDEATHSIG = 1


def pytest_configure(config: pytest.Config) -> None:
    internals.delay_workers(config)
    if GRANTS in getattr(config, "workerinput", {}):
        # Even a frozen worker ends with its controller, and its supervisor then clears up.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    """Returns None to leave the items to this process."""
    if not _may_start_workers(session):
        return None
    if not state(session.config).selected:
        return internals.run_as_xdist_would(session)
    with refusing("cannot run the cases"):
        return _run_cases(session)


@pytest.hookimpl(wrapper=True, specname="pytest_runtestloop")
def pytest_runtestloop_of_a_worker(session: pytest.Session) -> Generator[None, object, object]:
    channel = getattr(session.config, "workerinput", {}).get(GRANTS)
    if channel is None:
        return (yield)
    session.items.append(EndOfCase.from_parent(session, name="end of case"))
    with taking_grants(session.config, channel):
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> bool | None:
    return True if isinstance(item, EndOfCase) else None


def pytest_matrix_finish(state: RunState, run: Run) -> None:
    if seconds := full_durations(run):
        Durations(state.engine).record(seconds)


def _may_start_workers(session: pytest.Session) -> bool:
    config, option = session.config, session.config.option
    if not internals.has_xdist(config) or not state(config).is_controller or not session.items:
        return False
    return runs_tests(session) and not (option.usepdb or option.trace or option.numprocesses == 0)


def _run_cases(session: pytest.Session) -> bool | None:
    config, option = session.config, session.config.option
    checks = _checks_by_job(session)
    cards = dispatcher(config).capacity
    cap = len(option.tx) or state(config).engine.platform.cases_at_once or cards
    workers = min(most_at_once(list(checks), cards), cap)
    if workers < 2:
        return None
    in_order = {job: checks[job] for job in best_order(list(checks), cards)}
    return internals.run_on_cards(session, workers, dispatcher(config), in_order)


def _checks_by_job(session: pytest.Session) -> dict[Job, list[str]]:
    run = state(session.config)
    durations = Durations(run.engine)
    jobs = {
        case: Job(case.id, case.cards, durations.seconds(case))
        for case in run.selected
        if case.id not in run.problems
    }
    checks: dict[Job, list[str]] = {}
    for item in session.items:
        case = case_of(item)
        job = jobs[case] if case in jobs else Job("tests that need no cards", 0, 0.0)
        checks.setdefault(job, []).append(item.nodeid)
    return checks
