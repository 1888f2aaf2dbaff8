"""What the terminal shows while the cases run."""

import os
import sys
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import pytest

from harness import log
from harness.plugin import internals
from harness.results.record import NOT_RUN
from harness.results.recorder import Recorder
from harness.runner import Runner

if TYPE_CHECKING:
    from harness.results.live import LiveView


def shows_live_view(config: pytest.Config) -> bool:
    """Return whether the run is on a terminal that nothing else will write to. Its workers agree."""
    option = config.option
    shared = option.verbose or option.capture != "fd" or option.usepdb or option.trace
    return os.isatty(2) and os.environ.get("TERM", "dumb") != "dumb" and not shared


class Terminal:
    """The controller's plugin for what is shown of each check."""

    def __init__(self, recorder: Recorder, runner: Runner, config: pytest.Config) -> None:
        self._recorder = recorder
        self._view: LiveView | None = None
        self._stack = runner.cleanup.enter_context(ExitStack())
        internals.hide_progress(config)
        config.option.force_short_summary = True  # or pytest repeats each whole message when CI is set
        if shows_live_view(config):
            self._open_view(runner, config)

    def _open_view(self, runner: Runner, config: pytest.Config) -> None:
        from harness.results.live import LiveView  # rich is slow to import

        self._stack.enter_context(internals.holding_output(config))
        # A copy, since pytest redirects 2 while a check runs.
        terminal = self._stack.enter_context(os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding))
        cases = len(self._recorder.record.cases)
        view = LiveView(
            cases, runner.leasing.dispatcher.cards_of, self._recorder.folder / log.FILE_NAME, terminal
        )
        self._view = self._stack.enter_context(closing(view))

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        category, _, word = yield
        if report.failed and report.longreprtext.startswith(NOT_RUN):  # the cause has been shown once
            category, word = "not run", "NOT RUN"
        if category == "xfailed" and report.nodeid in self._recorder.checks:
            word = "WAIVED"
        return category, "", word  # dots would break up the lines of progress

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._view and nodeid in self._recorder.checks:
            case, check = self._recorder.checks[nodeid]
            self._view.begin(case.id, check)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if self._view and self._recorder.ends_its_case(nodeid):
            self._view.end(self._recorder.checks[nodeid][0])

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._stack.close()
