"""Makes one test of each check for each case that it applies to, and fills in the `Selection`."""

from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest

from harness.errors import HarnessError, InputError, Place
from harness.files import nearby
from harness.matrix.case import Case
from harness.plugin import fixtures, internals
from harness.plugin.session import (
    RUNNER,
    SELECTION,
    case_of,
    check_name,
    is_controller,
    planned_runner,
    refusing,
)
from harness.runner import CaseRun
from harness.selection import Check, explain_empty, fenced, markers_of, suite_files, with_exact_keywords
from harness.terminal import printable


def pytest_sessionstart(session: pytest.Session) -> None:
    session.config.pluginmanager.register(Collection(session.config))
    internals.collect_everything_under_lf(session.config)


def check_of(item: pytest.Item) -> Check:
    """Return what the test's `check` markers say."""
    try:
        return Check.merge((marker.args, marker.kwargs) for marker in item.iter_markers("check"))
    except HarnessError as error:
        raise InputError(_place(item), str(error)) from None


class Collection:
    """The hooks of one session's collection."""

    def __init__(self, config: pytest.Config) -> None:
        self._selection = config.stash[SELECTION]
        self._parameters: dict[Case, Any] = {}
        self._files: set[Path] = set()  # that pytest collected
        self._error: Exception | None = None  # raised once, not as a traceback for every suite
        self._completed = False

    @pytest.hookimpl(tryfirst=True)  # so that the case leads the ID of a check with parameters of its own
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if not _is_check(test := metafunc.definition):
            return
        self._selection.has_checks = True
        cases = []
        if not self._error:
            try:
                check = check_of(test)
                cases = self._selection.cases_for(test.name, check, planned_runner(test.config).planned.cases)
            except (HarnessError, OSError) as error:
                self._error = error
        metafunc.parametrize("case", [self._parameter(case) for case in cases], indirect=True)

    def _parameter(self, case: Case) -> Any:
        if case not in self._parameters:
            marks = [getattr(pytest.mark, name)(**values) for name, values in markers_of(case).items()]
            self._parameters[case] = pytest.param(case, id=case.id, marks=marks)
        return self._parameters[case]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.File):
            self._files.add(collector.path)
        if report.skipped:  # as by `importorskip`, so its checks are not even known
            self._selection.not_judged.append(f"{nearby(collector.path)} skipped")
        # pytest leaves a skipped test in the place of a check that applies to no case.
        report.result[:] = [node for node in report.result if not _is_check(node) or case_of(node)]
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if item.config.option.keyword and (case := case_of(item)):
            item.extra_keyword_matches.update(map(fenced, case.keywords))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        named: dict[tuple[Case, str], pytest.Item] = {}
        with refusing():
            if self._error:
                raise self._error
            for case, name, item in _checks_in_order(items):
                self._selection.add_known(case.id, name)
                other = named.setdefault((case, name), item)
                if other is not item and self._selection.replaces(name, _place(item), _place(other)):
                    named[case, name] = item
        items[:] = [item for item in items if not case_of(item)] + list(named.values())
        written = config.option.keyword
        if written and RUNNER in config.stash:
            config.option.keyword = with_exact_keywords(written, config.stash[RUNNER].planner)
        yield
        config.option.keyword = written
        self._completed = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Group what is left by case. Only now has every plugin had its turn to deselect and reorder."""
        if not self._completed:
            return
        by_case: dict[Case, list[pytest.Item]] = {}
        for case, name, item in _checks_in_order(session.items):
            self._selection.select(case, item.nodeid, name, check_of(item).needs | fixtures.needs_of(item))
            by_case.setdefault(case, []).append(item)
        session.items[:] = [item for item in session.items if not case_of(item)]
        for case, items in by_case.items():
            session.items += items
            case_run = CaseRun(session.config.stash[RUNNER], case)
            for item in items:
                item.stash[fixtures.CASE_RUN] = case_run
        if by_case and is_controller(session.config):
            self._add_uncollected_checks(session)

    def _add_uncollected_checks(self, session: pytest.Session) -> None:
        """Find the checks that a path, a node ID or --ignore left out, so that the record can name them."""
        config = session.config
        files = suite_files(
            config.rootpath, config.getini("testpaths"), {item.path for item in session.items}
        )
        if not any("::" in argument for argument in config.args):
            files -= self._files
        folders = {node.path: node for item in session.items for node in item.listchain()}
        for file in sorted(files):
            module = pytest.Module.from_parent(folders.get(file.parent, session), path=file)
            try:
                found = [(case.id, name) for case, name, _ in _checks_in_order(_items_under(module))]
            except (Exception, pytest.skip.Exception):  # its checks are unknown, so its name stands for them
                found = [(case_id, str(nearby(file))) for case_id in self._selection.known]
            for case_id, name in found:
                self._selection.add_known(case_id, name)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter, exitstatus: int) -> None:
        runner = terminalreporter.config.stash.get(RUNNER, None)
        if runner and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            for line in explain_empty(
                runner.planner, runner.planned, runner.config.option, internals.matches
            ):
                terminalreporter.write_line(printable(line), red=True)


def _is_check(item: object) -> bool:
    """Return whether it takes our `case`, and not a parameter or fixture of its own by that name."""
    return (
        isinstance(item, pytest.Function) and internals.module_of_fixture(item, "case") == fixtures.__name__
    )


def _checks_in_order(items: Iterable[pytest.Item]) -> Iterator[tuple[Case, str, pytest.Item]]:
    for item in sorted(filter(case_of, items), key=lambda item: check_of(item).order):
        if case := case_of(item):
            yield case, check_name(item), item


def _items_under(collector: pytest.Collector) -> Iterator[pytest.Item]:
    for node in collector.collect():
        if isinstance(node, pytest.Item):
            yield node
        else:
            yield from _items_under(node)


def _place(item: pytest.Item) -> Place:
    return Place(nearby(item.path), (item.reportinfo()[1] or 0) + 1)
