"""Declares the plugin to pytest, and makes the runner once a check needs a case.

PYTEST_DONT_REWRITE: `npu-matrix shards` imports this module before pytest starts.
"""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from harness.config import RunConfig, new_run_folder
from harness.engines.detect import open_engine
from harness.engines.engine import Engine
from harness.errors import HarnessError
from harness.files import explain_os_error
from harness.matrix.case import Case
from harness.planning.options import OPTIONS, declare, engine_options
from harness.runner import Runner
from harness.selection import Selection
from harness.services.starter import Starter
from harness.terminal import printable

SELECTION = pytest.StashKey[Selection]()
RUNNER = pytest.StashKey[Runner]()
LAST_FAILED = "npu-matrix/lastfailed"  # in pytest's cache; see `Recorder.failed_cases`

_MARKERS = (
    "multicard: a case on two or more cards",
    "singlecard: a case on one card",
    "case(family, cards, ep, tp, dp, pp, sleep, nz, ge, acl, eager): for -m 'case(ep=True, cards=2)'",
    "check(when, needs, order, may_damage): a check's cases, needs and turn, and if it may spoil the server",
)


class Hooks:
    @pytest.hookspec(firstresult=True)
    def pytest_matrix_starter(self, engine: Engine) -> Starter | None:
        """Return what starts servers, if not on this host alone."""


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(Hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    declare(parser.getgroup("npu-matrix").addoption, *OPTIONS)
    parser.addini("matrix_command", "how the commands that reproduce a failure begin", default="pytest")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    config.stash[SELECTION] = Selection()


def planned_runner(config: pytest.Config) -> Runner:
    """Return this process's runner. The first call opens the engine and plans."""
    if RUNNER in config.stash:
        return config.stash[RUNNER]
    option = config.option
    handed: dict[str, Any] = getattr(config, "workerinput", {}).get("npu_matrix", {})
    folder = Path(handed.get("folder") or option.results or new_run_folder()).absolute()
    command = shlex.split(config.getini("matrix_command"))
    if config.args_source is pytest.Config.ArgsSource.ARGS:
        command += config.args
    run_config = RunConfig(option, folder, command, option.collectonly, handed.get("cards"))
    engine = open_engine(engine_options(option, planning_only=option.collectonly))
    starter = config.hook.pytest_matrix_starter(engine=engine) or Starter(engine, str(folder))
    runner = Runner(run_config, engine, starter, config.stash[SELECTION])
    config.add_cleanup(runner.cleanup.close)
    runner.problems = handed.get("problems", {})
    failed = config.cache.get(LAST_FAILED, {}) if config.getoption("lf", False) else {}
    runner.plan(set(failed.values()))
    config.stash[RUNNER] = runner
    return runner


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    if runner := node.config.stash.get(RUNNER, None):
        folder, cards = str(runner.config.folder), runner.planner.cards
        node.workerinput["npu_matrix"] = {"folder": folder, "cards": cards, "problems": runner.problems}


@contextlib.contextmanager
def refusing(doing: str = "cannot prepare the run") -> Iterator[None]:
    """Turn an error that the user can fix into pytest's one-line refusal."""
    try:
        yield
    except HarnessError as error:
        raise pytest.UsageError(printable(str(error))) from None
    except OSError as error:
        raise pytest.UsageError(printable(f"{doing}: {explain_os_error(error)}")) from None


def runs_tests(session: pytest.Session) -> bool:
    """Return whether pytest will run what it collects."""
    option = session.config.option
    uncollectable = session.testsfailed and not option.continue_on_collection_errors
    return not (uncollectable or option.collectonly or option.setupplan)


def is_controller(config: pytest.Config) -> bool:
    return not hasattr(config, "workerinput")


def case_of(item: object) -> Case | None:
    """Return the case that a test is for, if it is a check."""
    case = getattr(getattr(item, "callspec", None), "params", {}).get("case")
    return case if isinstance(case, Case) else None


def check_name(item: pytest.Item) -> str:
    """Return the check's name without its case, as in `test_label` or `test_length[long]`."""
    case = case_of(item)
    assert case
    return item.name.replace(f"[{case.id}]", "").replace(f"[{case.id}-", "[")
