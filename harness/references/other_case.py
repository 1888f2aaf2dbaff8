"""A reference from another case of the same model, where transformers gives none."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from harness.accuracy.baselines import output_affecting_options
from harness.checks import consistency
from harness.checks.label import check_label
from harness.checks.logprobs import LogprobComparator
from harness.checks.reference import measure_reference
from harness.checks.workloads import Workloads
from harness.engines.engine import Engine
from harness.engines.pair import example_launches
from harness.errors import HarnessError
from harness.files import write_atomically
from harness.matrix.case import Case
from harness.planning.planner import PLAIN_GRAPHS, Planner
from harness.references.cache import Cache, cache_name
from harness.references.data import Reference
from harness.secrets import scrub
from harness.services.deployment import retry_once
from harness.services.errors import ServerFault
from harness.services.server import Server
from harness.services.starter import engine_environment

# Any inherited variable may change the engine's answers, except those that only name a shell or a job.
_SESSION_VARIABLES = ("_", "HOSTNAME", "OLDPWD", "PWD", "SHLVL", "STY")
_SESSION_PREFIXES = ("ACTIONS_", "CI_", "GITHUB_", "RUNNER_", "SSH_", "TERM", "TMUX", "VSCODE_", "XDG_")

Start = Callable[[], AbstractContextManager[Server]]  # runs the other case for the length of a block


def choose_other_case(planner: Planner, case: Case) -> Case | None:
    """Return the model's simplest case; for that one itself, a neighbour that computes differently."""
    for other in _candidates(planner, case):
        if (
            other
            and other.expect == "pass"
            and other.cards <= case.cards
            and (other.dtype, output_affecting_options(other)) == (case.dtype, output_affecting_options(case))
            and _launch(planner.engine, other) != _launch(planner.engine, case)
        ):
            return other
    return None


class OtherCaseReferences:
    """Launches and measures other cases. Each is cached by weights, launch, variables, engine and chip."""

    def __init__(self, engine: Engine, cache: Cache) -> None:
        self._engine = engine
        self._cache = cache
        self._inherited = {}
        for name, value in os.environ.items():
            if name not in _SESSION_VARIABLES and not name.startswith(_SESSION_PREFIXES):
                self._inherited[name] = value

    def forget_failures(self) -> None:
        """Remove what an earlier run with the same results folder left."""
        for log in self._cache.run_folder.glob("case-*.log"):
            log.unlink(missing_ok=True)

    def get(self, other: Case, weights: Path, start: Start) -> Reference:
        """Return the other case's figures. One that is at fault is not launched again in this run."""
        launches = example_launches(self._engine, other).values()
        argv = [word for launch in launches for word in launch.argv]
        env: dict[str, str] = {}
        for launch in launches:
            env |= engine_environment(self._inherited, launch)
        name = cache_name(
            "case", weights, self._versions, self._engine.platform.chip, argv, env, other.launcher
        )
        failure = self._cache.run_folder / f"{name}.log"
        with self._cache.lock(name):
            if path := self._cache.find(f"{name}.json"):
                return Reference.load(path)
            if failure.exists():
                raise HarnessError(failure.read_text(encoding="utf-8"))
            try:
                reference = retry_once(other, lambda: _measure(start))
            except (AssertionError, HarnessError) as error:
                if isinstance(error, ServerFault) and error.is_infrastructure:  # the next case tries anew
                    raise HarnessError(f"{other.id} met an infrastructure failure twice: {error}") from None
                message = f"{other.id} failed its own checks: {error}"
                write_atomically(failure, scrub(message, env))
                raise HarnessError(message) from None
            if self._engine.describe() == self._versions:  # or the engine was edited meanwhile
                self._cache.write(f"{name}.json", reference.model_dump_json())
            return reference

    @cached_property
    def _versions(self) -> dict[str, str]:
        return self._engine.describe()


def _measure(start: Start) -> Reference:
    with start() as server:
        workloads, oracle = Workloads(server), LogprobComparator.of(server, None, {}, [])
        check_label(workloads)
        consistency.check_single_requests(workloads, oracle)
        consistency.check_load(workloads, oracle)
        consistency.check_long_prompts(workloads, oracle)
        if server.case.parallel.dp > 1 and "rank_prompt_logprobs" in server.capabilities:
            consistency.check_ranks_agree(workloads, oracle)
        return measure_reference(workloads, f"the case {server.case.id}")


def _candidates(planner: Planner, case: Case) -> Iterator[Case | None]:
    yield planner.simplest(case)
    for axis in ("graph", "parallel"):
        yield from (planner.vary(case, {axis: value.label}) for value in case.matrix.axes.get(axis, ()))
    yield from (planner.plain(case, graph) for graph in PLAIN_GRAPHS)


def _launch(engine: Engine, case: Case) -> object:
    return [(each.argv, dict(each.env)) for each in example_launches(engine, case).values()], case.launcher
