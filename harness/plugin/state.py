"""What one pytest process knows about the run. Nothing is worked out until a check needs a case."""

import contextlib
import os
import shlex
import time
from collections.abc import Iterator, Set
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from harness.engines.detect import open_engine
from harness.engines.engine import Engine
from harness.errors import HarnessError
from harness.files import cache_folder, nearby
from harness.matrix.case import Case
from harness.matrix.loading import load_matrices
from harness.planning.options import engine_options
from harness.planning.planner import Plan, Planner
from harness.results.record import case_folder
from harness.results.waivers import Waivers
from harness.services.starter import Starter
from harness.terminal import printable

# The key in pytest's cache of the case ID of each check that was red when it last ran, by node ID.
LAST_FAILED = "npu-matrix/lastfailed"

_STATE = pytest.StashKey["RunState"]()
_WORKER_KEY = "npu_matrix"


class RunState:
    waivers: Waivers  # read once a case is selected

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.is_controller = not hasattr(config, "workerinput")
        self._from_controller: dict[str, Any] = getattr(config, "workerinput", {}).get(_WORKER_KEY, {})
        self.checks: dict[str, list[str]] = {}  # case ID -> all of its checks, selected or not
        self.selected: dict[Case, list[pytest.Item]] = {}
        self.notices: list[str] = []  # for the record
        self.not_judged: list[str] = []  # likewise
        self.problems: dict[str, str] = self._from_controller.get("problems", {})  # found while preparing
        # pytest points descriptor 2 elsewhere while a check runs. xdist's workers inherit ours.
        self._terminal = os.dup(2)
        config.add_cleanup(lambda: os.close(self._terminal))
        config.stash[_STATE] = self

    @cached_property
    def engine(self) -> Engine:
        return open_engine(engine_options(self.config.option, planning_only=self.config.option.collectonly))

    @cached_property
    def starter(self) -> Starter:
        starter: Starter = self.config.hook.pytest_matrix_starter(config=self.config, engine=self.engine)
        starter = starter or Starter(self.engine, str(self.folder))
        self.config.add_cleanup(starter.close)
        return starter

    @cached_property
    def planner(self) -> Planner:
        matrices = load_matrices(self.config.option.matrix)
        cards: int | None = self._from_controller.get("cards", self.config.option.cards)
        if not self._from_controller and not self.config.option.collectonly:
            # Busy and unhealthy cards count, so that the plan does not shrink in silence.
            present = len(self.engine.platform.cards())
            cards = min(present, cards or present) * self.starter.hosts
        return Planner(matrices, self.engine, cards)

    @cached_property
    def plan(self) -> Plan:
        option = self.config.option
        plan = self.planner.plan(option.tier, option.case)
        if self.config.getoption("lf", False) and not option.case:
            return Plan([*plan.cases, *self._last_failed_outside(plan)], plan.left_out)
        return plan

    def _last_failed_outside(self, plan: Plan) -> list[Case]:
        """Return the cases that --lf asks for and the tier's cover lacks."""
        failed = set(self.config.cache.get(LAST_FAILED, {}).values())
        cases = []
        refusals = []
        for case_id in sorted(failed - {case.id for case in plan.cases}):
            try:
                cases.append(self.planner.case(case_id))
            except HarnessError as error:
                refusals.append(f"--lf cannot run {case_id} again: {error}")
        if refusals and len(refusals) == len(failed):
            raise HarnessError(
                f"{refusals[0]}\nUse the options of the run in which it failed, or leave out --lf."
            )
        self.notices += refusals
        return cases

    @cached_property
    def folder(self) -> Path:
        new = Path("results", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        return Path(self._from_controller.get("folder") or self.config.option.results or new).absolute()

    def case_folder(self, case: Case) -> Path:
        folder = case_folder(self.folder, case.id)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def will_run(self, session: pytest.Session) -> bool:
        """Whether the test loop is about to run a case."""
        return bool(self.selected) and runs_tests(session)

    def fixtures_of(self, case: Case) -> Set[str]:
        return {name for item in self.selected[case] for name in getattr(item, "fixturenames", ())}

    def progress(self, text: str) -> None:
        if self.config.get_verbosity() > -2:
            with contextlib.suppress(OSError):  # a closed pipe or a full disk must not change a verdict
                os.write(self._terminal, f"{time.strftime('%H:%M:%S')} {printable(text)}\n".encode())

    def hand_to_worker(self, workerinput: dict[str, Any]) -> None:
        if self.selected:
            known = {"folder": str(self.folder), "cards": self.planner.cards, "problems": self.problems}
            workerinput[_WORKER_KEY] = known

    def reproduce(self, case: Case) -> str:
        """The one command that runs this case again as it ran here."""
        config, option = self.config, self.config.option
        words = shlex.split(config.getini("matrix_command"))
        words += config.args if config.args_source is pytest.Config.ArgsSource.ARGS else []
        words += ["--case", case.id]
        words += [f"--matrix={nearby(case.matrix.path)}"] if option.matrix else []
        engine = ("backend", "emulate", "engine_python", "release", "soc")
        for name in (*engine, "tier", "baselines", "cold", "record"):
            value = getattr(option, name)
            text = str(nearby(value)) if isinstance(value, Path) else value
            if value and text not in ("pr", "fixtures/baselines"):
                words.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={text}"))
        return shlex.join(words)


def state(config: pytest.Config) -> RunState:
    return config.stash[_STATE]


def has_state(config: pytest.Config) -> bool:
    """Return whether pytest got as far as configuring the plugin."""
    return _STATE in config.stash


@contextlib.contextmanager
def refusing(doing: str = "cannot prepare the run") -> Iterator[None]:
    """Turn an error that the user can fix into pytest's one-line refusal."""
    try:
        yield
    except HarnessError as error:
        raise pytest.UsageError(printable(str(error))) from None
    except OSError as error:
        message = f"{doing}: {error}"
        if cache_folder().is_relative_to(str(error.filename)) or str(cache_folder()) in message:
            message += ". Set NPU_MATRIX_CACHE to a folder that you can write."
        raise pytest.UsageError(printable(message)) from None


def runs_tests(session: pytest.Session) -> bool:
    option = session.config.option
    uncollectable = session.testsfailed and not option.continue_on_collection_errors
    return not (uncollectable or option.collectonly or option.setupplan)


def case_of(item: object) -> Case | None:
    case = getattr(getattr(item, "callspec", None), "params", {}).get("case")
    return case if isinstance(case, Case) else None


def check_name(item: pytest.Item) -> str:
    """The item's name without its case, as in `test_label` or `test_length[long]`."""
    case = case_of(item)
    assert case
    return item.name.replace(f"[{case.id}]", "").replace(f"[{case.id}-", "[")
