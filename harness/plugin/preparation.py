"""Does all that needs no card, once, between selection and the first lease."""

import signal
import sys
from collections.abc import Generator

import pytest

from harness.errors import HarnessError, counted
from harness.lint.files import findings_by_case
from harness.matrix.catalog import confirm_dtype
from harness.plugin.state import RunState, refusing, state
from harness.results.verdict import EMULATED_WARNING
from harness.terminal import printable


def pytest_report_collectionfinish(config: pytest.Config) -> list[str]:
    run = state(config)
    if not run.selected:
        return []
    with refusing():
        stack = ", ".join(f"{name} {value}" for name, value in run.engine.describe().items())
    lines = [f"npu-matrix: {counted(len(run.selected), 'case')} of the {config.option.tier} tier; {stack}"]
    if run.engine.platform.emulated:
        lines.append(EMULATED_WARNING)
    return [printable(line) for line in lines]


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    run = state(session.config)
    if not run.will_run(session):
        return (yield)
    # A cancelled CI job sends SIGTERM, which should end a run as cleanly as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if run.is_controller:
        with refusing():
            _prepare(run)
    return (yield)


def _prepare(run: RunState) -> None:
    if sys.flags.optimize:
        raise HarnessError("Python runs with -O or PYTHONOPTIMIZE, which would turn every check off.")
    run.engine.prepare(run.progress)
    run.starter.warm_up(next(iter(run.selected)))
    findings = findings_by_case(run.engine, list(run.selected))
    unavailable: dict[str, HarnessError] = {}  # by source: a download that failed is not tried for each case
    for case in run.selected:
        source = case.model.source or case.model_name
        try:
            if found := findings.get(case.id):
                raise HarnessError("\n".join(f"{finding.place}: {finding.message}" for finding in found))
            if source in unavailable:
                raise unavailable[source]
            try:
                folder = run.engine.fetch_model(case, run.progress)
            except HarnessError as error:
                unavailable[source] = error
                raise
            confirm_dtype(case, folder)
            run.config.hook.pytest_matrix_prepare(state=run, case=case, fixtures=run.fixtures_of(case))
        except HarnessError as error:
            run.problems[case.id] = printable(str(error))
