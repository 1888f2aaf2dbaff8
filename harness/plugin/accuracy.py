"""Loads each task once, before any card is leased, and gives checks the `accuracy` fixture."""

import shlex
from collections.abc import Set
from contextlib import ExitStack, suppress

import pytest

from harness.accuracy.baselines import require_folder
from harness.accuracy.evaluator import AccuracyEvaluator
from harness.accuracy.lm_eval_proxy import DatasetUnavailable, running_lm_eval
from harness.accuracy.plan import AccuracyConfig, plan_task, select_tasks
from harness.accuracy.score import Score
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.plugin.state import RunState, state
from harness.services.server import Server
from harness.terminal import Progress

_LOADED = pytest.StashKey[set[str]]()


def _config(run: RunState, case: Case) -> AccuracyConfig:
    option, command = run.config.option, run.reproduce(case)
    folder = [word for word in shlex.split(command) if word.startswith("--baselines=")]
    accept = shlex.join(["npu-matrix", "baseline", "accept", "results/latest", *folder])
    return AccuracyConfig(
        run_folder=run.folder,
        baselines=option.baselines,
        chip=run.engine.platform.chip or run.engine.platform.name,
        recording=option.record,
        every_item=option.tier == "weekly",
        how_to_record=f"  {command} --record\n  {accept}",
        versions=run.engine.describe(),
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config) -> None:
    if config.option.record:
        return  # `baseline accept` makes the folder
    try:
        require_folder(config.option.baselines)
    except HarnessError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_matrix_prepare(state: RunState, case: Case, fixtures: Set[str]) -> None:
    if "accuracy" not in fixtures or not case.model.tasks:
        return
    config = _config(state, case)
    runnable, _ = select_tasks(case, config)
    for task in runnable:
        if _LOADED not in state.config.stash:
            lm_eval = ExitStack()
            lm_eval.enter_context(running_lm_eval(state.folder))
            state.config.add_cleanup(lm_eval.close)
        loaded = state.config.stash.setdefault(_LOADED, set())
        if task.name not in loaded:
            loaded.add(task.name)
            state.progress(f"loading the task {task.name}")
        with suppress(DatasetUnavailable):  # the accuracy check reports it, and the others still run
            plan_task(case, task, config)


@pytest.fixture
def accuracy(
    request: pytest.FixtureRequest,
    server: Server,
    progress: Progress,
    scores: list[Score],
    not_judged: list[str],
) -> AccuracyEvaluator:
    """Return an evaluator for the model's tasks on the case's server."""
    return AccuracyEvaluator(
        server, _config(state(request.config), server.case), progress, scores, not_judged
    )
