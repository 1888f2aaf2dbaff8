"""Takes each check through its `CaseRun`, and carries the result to the record and the exit code."""

import contextlib
import json
import signal
import sys
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import pytest

from harness.errors import counted
from harness.log import logging_to
from harness.plugin import internals
from harness.plugin.collection import check_of
from harness.plugin.fixtures import ATTEMPT, CASE_RUN
from harness.plugin.session import (
    LAST_FAILED,
    RUNNER,
    SELECTION,
    case_of,
    check_name,
    is_controller,
    refusing,
    runs_tests,
)
from harness.plugin.terminal import Terminal, shows_live_view
from harness.results.attempt import (
    Attempt,
    Clean,
    Failed,
    Problem,
    cleaner,
    message_of,
    secrets_of,
    waiver_of,
)
from harness.results.recorder import Recorder, Update
from harness.results.summary import header, summary
from harness.results.verdict import run_verdict
from harness.results.writer import claim_folder, unlink_latest, withdraw_record
from harness.secrets import hide
from harness.services.attached import NotAvailable
from harness.terminal import printable

_PAYLOAD = "npu_matrix"  # the report's attribute. xdist carries only plain values, so it holds JSON


# Before the checks. An earlier record must never pass for the verdict of a run that gets none.


def pytest_plugin_registered(plugin: object) -> None:
    if isinstance(plugin, pytest.Config):
        plugin.add_cleanup(lambda: _withdraw_if_unparsed(plugin))


def _withdraw_if_unparsed(config: pytest.Config) -> None:
    if SELECTION not in config.stash and sys.exc_info()[1]:  # pytest refused its command line
        withdraw_record(config.invocation_params.args)


def pytest_sessionstart(session: pytest.Session) -> None:
    folder = session.config.option.results
    if folder and is_controller(session.config) and runs_tests(session):
        with refusing(f"cannot write the run's record in {folder}"):
            session.config.add_cleanup(claim_folder(folder).close)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    owns_latest = not config.option.results and is_controller(config) and runs_tests(session)
    try:
        return (yield)
    finally:
        if config.stash[SELECTION].has_checks:
            internals.filter_terminal(config, partial(hide, secrets_of(*config.stash[SELECTION].selected)))
        if owns_latest and (config.stash[SELECTION].has_checks or session.testsfailed or sys.exc_info()[1]):
            unlink_latest()


def pytest_report_collectionfinish(config: pytest.Config) -> list[str]:
    if not (cases := config.stash[SELECTION].selected):
        return []
    with refusing():
        return header(len(cases), config.option.tier, config.stash[RUNNER].engine)


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    if (cases := config.stash[SELECTION].selected) and runs_tests(session):
        # A cancelled CI job sends SIGTERM, which should end a run as cleanly as Ctrl-C.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        runner = config.stash[RUNNER]
        with refusing(f"cannot write the run's record in {runner.config.folder}"):
            stop_printing = runner.cleanup.enter_context(logging_to(runner.config.folder, cleaner(*cases)))
        if config.get_verbosity() < -1:
            stop_printing()
        if is_controller(config):
            with refusing():
                recorder = runner.prepare()
                config.pluginmanager.register(Reporter(recorder, session))
                config.pluginmanager.register(Terminal(recorder, runner, config))
        if shows_live_view(config):
            stop_printing()
    return (yield)


# In the process that runs a check.


@contextlib.contextmanager
def _skipping_if_not_available() -> Iterator[None]:
    try:
        yield
    except NotAvailable as reason:
        pytest.skip(str(reason))


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
def pytest_runtest_setup_of_fixtures() -> Generator[None]:
    with _skipping_if_not_available():
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if CASE_RUN in item.stash:
        item.stash[ATTEMPT] = Attempt(check_name(item))  # anew, since another plugin may rerun a check
        item.stash[CASE_RUN].begin(check_name(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    try:
        with _skipping_if_not_available():
            yield
    finally:
        if CASE_RUN in item.stash:
            item.stash[ATTEMPT].called = True  # so any earlier report of the call was a subtest's


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
    try:
        yield
    finally:
        if CASE_RUN in item.stash and case_of(nextitem) is not case_of(item):
            item.stash[CASE_RUN].close()


@pytest.hookimpl(wrapper=True)  # outside pytest's own, which applies xfail
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if not (case_run := item.stash.get(CASE_RUN, None)):
        return report
    attempt = item.stash.setdefault(ATTEMPT, Attempt(check_name(item)))
    clean = cleaner(case_run.case)
    error = call.excinfo.value if call.excinfo else None
    if isinstance(error, pytest.fail.Exception):
        error = AssertionError(str(error))
    xfail = getattr(report, "wasxfail", None) if report.skipped else None
    problems = []
    if report.failed or xfail is not None:
        problems = case_run.check(attempt, Failed(error, report.longreprtext, xfail))
    elif report.skipped:
        attempt.skip(str(error or ""), call.when)
        if isinstance(report.longrepr, tuple):
            report.longrepr = *report.longrepr[:2], clean(report.longrepr[2])
    if call.when == "call" and attempt.called:
        attempt.seconds = report.duration
        problems = attempt.problems  # with those of its subtests
    if problems:
        _show(problems, report, case_run.pointers(error), clean)
    report.sections = [(title, clean(text)) for title, text in report.sections]
    if call.when == "teardown" and attempt.problems and check_of(item).may_damage:
        case_run.stop_services()
    setattr(report, _PAYLOAD, json.dumps(case_run.record(attempt).model_dump(exclude_defaults=True)))
    return report


def _show(problems: list[Problem], report: pytest.TestReport, pointers: str, clean: Clean) -> None:
    """Make pytest's report say the same as the record."""
    report.longrepr = clean(message_of(problems) + pointers)
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)
    if waiver := waiver_of(problems):
        report.outcome, report.wasxfail = "skipped", clean(waiver)  # pytest counts that as xfailed


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    for item in session.items:  # after Ctrl-C, a case may still be open
        if CASE_RUN in item.stash:
            item.stash[CASE_RUN].close()


class Reporter:
    """The controller's plugin for a run that has cases."""

    def __init__(self, recorder: Recorder, session: pytest.Session) -> None:
        self._recorder = recorder
        self._session = session
        if session.testsfailed:
            recorder.record.errors.append(f"{counted(session.testsfailed, 'file')} could not be collected.")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._recorder.begin_test(nodeid)

    @pytest.hookimpl(tryfirst=True)  # on disk before the user is told
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if str(report.outcome) == "rerun":  # pytest-rerunfailures' word
            self._recorder.note_rerun(report.nodeid)
        # Removed, since pytest keeps every report to the end of the run.
        update = Update.model_validate(json.loads(vars(report).pop(_PAYLOAD, "{}")))
        if not self._recorder.update(report.nodeid, update, str(report.longrepr) if report.failed else None):
            self._session.shouldfail = f"the disk under {self._recorder.folder} is full"

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._recorder.end_test(nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, since other plugins may set the exit code
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        try:
            yield
        finally:
            self._finish(session, self._recorder)

    def _finish(self, session: pytest.Session, recorder: Recorder) -> None:
        stopped = bool(session.shouldfail and session.testsfailed)  # -x is a verdict; a full disk is none
        if not recorder.close(int(session.exitstatus), stopped_at_failure=stopped):
            session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR
        if not run_verdict(recorder.record).green:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if cache := getattr(session.config, "cache", None):  # the next run's cover may lack a red case
            earlier = cache.get(LAST_FAILED, {})
            if (failed := recorder.failed_cases(earlier)) != earlier:
                cache.set(LAST_FAILED, failed)
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.section("npu-matrix")
            for text, colour in summary(recorder.record, recorder.folder):
                terminal.write_line(printable(text), **{colour: True} if colour else {})
