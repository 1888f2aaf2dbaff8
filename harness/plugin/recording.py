"""Connects the controller's reports to the record, and the verdict to the summary and the exit code."""

import argparse
import contextlib
import platform
import sys
from collections.abc import Generator
from importlib.metadata import version
from pathlib import Path

import pytest

from harness.errors import HarnessError, counted
from harness.planning.planner import Plan
from harness.plugin import internals
from harness.plugin.collection import HAS_CHECKS
from harness.plugin.outcomes import cleaner, take_update
from harness.plugin.state import LAST_FAILED, RunState, check_name, has_state, refusing, runs_tests, state
from harness.results.blank import blank_run
from harness.results.record import CheckResult, Run
from harness.results.recorder import Recorder
from harness.results.summary import case_headline, summary
from harness.results.verdict import RED, State, check_state, run_verdict
from harness.results.waivers import known_check_names, waiver_findings
from harness.results.writer import RecordWriter, claim_folder, link_latest, unlink_latest
from harness.terminal import printable

Status = tuple[str, str, object]


def pytest_plugin_registered(plugin: object) -> None:
    if isinstance(plugin, pytest.Config):
        plugin.add_cleanup(lambda: _withdraw_if_unparsed(plugin))


def _withdraw_if_unparsed(config: pytest.Config) -> None:
    """Withdraw the earlier record if pytest refused its command line, after which it calls no hook."""
    if has_state(config) or sys.exc_info()[1] is None:
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--results", type=Path, nargs="?")
    folder = parser.parse_known_args(list(map(str, config.invocation_params.args)))[0].results
    if folder is None:
        unlink_latest()
    elif folder.is_dir():
        with contextlib.suppress(HarnessError, OSError):
            claim_folder(folder).close()


def pytest_sessionstart(session: pytest.Session) -> None:
    run = state(session.config)
    if run.is_controller and run.config.option.results and runs_tests(session):
        with refusing(f"cannot write the run's record in {run.folder}"):
            run.config.add_cleanup(claim_folder(run.folder).close)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    """Unlink results/latest, which would pass for the verdict of a run that never gets a record."""
    config = session.config
    if config.option.results or not (state(config).is_controller and runs_tests(session)):
        return (yield)
    try:
        result = yield
    except BaseException:
        unlink_latest()
        raise
    if HAS_CHECKS in config.stash or session.testsfailed:
        unlink_latest()
    return result


@pytest.hookimpl(wrapper=True, trylast=True)  # inside the preparation, which may refuse the run
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    run = state(session.config)
    if run.will_run(session) and run.is_controller:
        with refusing(f"cannot write the run's record in {run.folder}"):
            session.config.pluginmanager.register(Reporter(run, session))
    return (yield)


class Reporter:
    """The controller's plugin for a run that has cases."""

    def __init__(self, run: RunState, session: pytest.Session) -> None:
        self._run = run
        self._session = session
        self._checks: dict[str, tuple[str, str]] = {}  # case ID and check name, by node ID
        selected = {}
        for case, items in run.selected.items():
            selected[case.id] = [check_name(item) for item in items]
            self._checks |= {item.nodeid: (case.id, check_name(item)) for item in items}
        self._last_checks = {items[-1].nodeid for items in run.selected.values()}
        self._to_rerun: set[str] = set()
        self._ended = 0
        self._record = _blank_record(run)
        if session.testsfailed:
            self._record.errors.append(f"{counted(session.testsfailed, 'file')} could not be collected.")
        self._recorder = Recorder(self._record, selected)
        self._writer = RecordWriter(run.folder, self._record)
        if not run.config.option.results:
            link_latest(run.folder)
        internals.hide_progress(run.config)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Status, Status]:
        category, _, word = yield
        if category == "xfailed" and report.nodeid in self._checks:
            word = "WAIVED"
        return category, "", word  # dots would break up the lines of progress

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._to_rerun.discard(nodeid)

    @pytest.hookimpl(tryfirst=True)  # on disk before the user is told
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid not in self._checks:
            if report.failed:
                text = f"{report.nodeid}, a test with no case, failed.\n{report.longrepr}"
                self._record.errors.append(cleaner(None)(text))
            return
        case_id, name = self._checks[report.nodeid]
        if internals.will_be_rerun(report) and report.nodeid not in self._to_rerun:
            self._to_rerun.add(report.nodeid)
            self._recorder.note_rerun(case_id, name)
        update = take_update(report)
        if update:
            self._recorder.update(case_id, update)
        if report.failed and not (update and update.check and check_state(update.check) in RED):
            # Another plugin failed the check, or xdist made up the report for a worker that crashed.
            message = cleaner(None)(str(report.longrepr))
            self._recorder.overrule(case_id, CheckResult(name=name, outcome="error", message=message))
        if not self._writer.update(self._recorder.cases[case_id]):
            self._session.shouldfail = f"the disk under {self._run.folder} is full"

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if nodeid in self._last_checks and nodeid not in self._to_rerun:
            self._ended += 1
            case = self._recorder.cases[self._checks[nodeid][0]]
            self._run.progress(f"[{self._ended}/{len(self._record.cases)}] {case_headline(case)}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, since other plugins may set the exit code
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        try:
            yield
        finally:
            self._close_record(session)
            if not run_verdict(self._record).green:
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            self._remember_failures()
            self._print_summary()

    def _close_record(self, session: pytest.Session) -> None:
        run, record = self._run, self._record
        complaint = ""
        if session.exitstatus:
            complaint = f"pytest ended with exit code {int(session.exitstatus)}. Its output says why."
        # -x is a verdict; a full disk is none.
        self._recorder.end(
            stopped_at_failure=bool(session.shouldfail and session.testsfailed), complaint=complaint
        )
        record.notices += run.waivers.notices(list(zip(run.selected, record.cases, strict=True)))
        run.config.hook.pytest_matrix_finish(state=run, run=record)
        if not self._writer.close():
            record.errors.append(f"The record in {run.folder} is incomplete: the disk is full.")
            session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR
            self._writer.close()  # results.json may have fitted, and must not stay green

    def _remember_failures(self) -> None:
        """Keep the case of each red check for --lf, since the next run's cover may not have it."""
        if not (cache := getattr(self._run.config, "cache", None)):
            return
        states: dict[tuple[str, str], State] = {}
        for case in self._record.cases:
            states |= {(case.id, check.name): check_state(check) for check in case.checks}
        failed = cache.get(LAST_FAILED, {})
        for nodeid, check in self._checks.items():
            if check not in states:
                continue
            if states[check] in RED:
                failed[nodeid] = check[0]
            else:
                failed.pop(nodeid, None)
        if failed != cache.get(LAST_FAILED, {}):
            cache.set(LAST_FAILED, failed)

    def _print_summary(self) -> None:
        if terminal := self._run.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.section("npu-matrix")
            for text, colour in summary(self._record, self._run.folder):
                terminal.write_line(printable(text), **{colour: True} if colour else {})


def _blank_record(run: RunState) -> Run:
    option = run.config.option
    record = blank_run(run.planner, Plan(list(run.selected), run.plan.left_out), option.tier)
    record.versions = {"npu-matrix": version("npu-matrix"), **run.engine.describe()}
    record.host = platform.node()
    record.recording = option.record
    record.notices += run.notices
    record.not_judged += run.not_judged
    if deselected := len(run.plan.cases) - len(run.selected):
        record.not_judged.append(f"{counted(deselected, 'case')} not selected")
    names = known_check_names()
    for case, result in zip(run.selected, record.cases, strict=True):
        result.reproduce = run.reproduce(case)
        result.not_run = list(run.checks[case.id])
        names.update(run.checks[case.id])
    for finding in waiver_findings(run.planner.matrices, names):
        record.notices.append(f"{finding.place}: {finding.message}")
    return record
