"""Makes `-k deepseek_ep` exact, and explains a selection that matches nothing."""

import re
from collections.abc import Generator, Iterator
from dataclasses import replace

import pytest

from harness.engines.detect import open_engine
from harness.errors import HarnessError
from harness.matrix.case import FEATURES, TIERS, Case
from harness.planning.options import engine_options
from harness.planning.planner import Planner
from harness.plugin import internals
from harness.plugin.collection import HAS_CHECKS, markers_of
from harness.plugin.state import RunState, case_of, state
from harness.terminal import printable


def _fenced(keyword: str) -> str:
    """-k matches substrings, so a keyword is exact only between characters that no ID holds."""
    return f":{keyword}:"


def _exact(expression: str, run: RunState) -> str:
    families = {value.parsed.family for matrix in run.planner.matrices for value in matrix.axes["model"]}
    keywords = {f"{family}_{feature}" for family in families for feature in FEATURES}
    return re.sub(r"[^\s()]+", lambda w: _fenced(w[0]) if w[0].lower() in keywords else w[0], expression)


def pytest_itemcollected(item: pytest.Item) -> None:
    if item.config.option.keyword and (case := case_of(item)):
        item.extra_keyword_matches.update(map(_fenced, case.keywords))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config) -> Generator[None]:
    written = config.option.keyword
    if written and HAS_CHECKS in config.stash:
        config.option.keyword = _exact(written, state(config))
    try:
        yield
    finally:
        config.option.keyword = written


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, exitstatus: int) -> None:
    config = terminalreporter.config
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and HAS_CHECKS in config.stash:
        run = state(config)
        terminalreporter.write_line(
            f"Nothing was selected from the {len(run.plan.cases)} cases of the {config.option.tier} tier "
            f"on the {run.engine.platform.name} backend.",
            red=True,
        )
        for hint in _elsewhere(run):
            terminalreporter.write_line(printable(hint))
        for omission in run.plan.left_out[:5]:
            terminalreporter.write_line(printable(f"Left out ({omission.count}): {omission.reason}"))


def _elsewhere(run: RunState) -> Iterator[str]:
    option = run.config.option
    planners = {"": run.planner}
    for name in {matrix.backend for matrix in run.planner.matrices} - {run.engine.platform.name}:
        try:
            options = replace(engine_options(option, planning_only=True), backend=name, engine_python=None)
            planners[f"--backend {name} "] = Planner(run.planner.matrices, open_engine(options), None)
        except HarnessError as error:
            yield f"The {name} matrices could not be planned: {error}"
    for backend, planner in planners.items():
        for tier in TIERS:
            matching = [case for case in planner.plan(tier).cases if _matches(case, run)]
            if matching and (backend or tier != option.tier):
                yield f"With {backend}--tier {tier}, {len(matching)} match, such as {matching[0].id}."
                break


def _matches(case: Case, run: RunState) -> bool:
    marks = markers_of(case)
    names = [case.id, *map(_fenced, case.keywords), *(mark.name for mark in marks)]

    def has_keyword(word: str, /, **_: object) -> bool:
        return any(word.lower() in name for name in names)

    def has_marker(name: str, /, **wanted: object) -> bool:
        return any(mark.name == name and wanted.items() <= mark.kwargs.items() for mark in marks)

    option = run.config.option
    filters = ((_exact(option.keyword, run), has_keyword), (option.markexpr, has_marker))
    return all(internals.evaluate(text, matcher) for text, matcher in filters if text.strip())
