"""Loads each task once, before any card is leased, and gives checks the `accuracy` fixture."""

import shlex
from collections.abc import Set
from contextlib import ExitStack

import pytest

from harness.accuracy.assignments import Terms, assign, due_tasks
from harness.accuracy.examiner import Examiner
from harness.accuracy.grader import running_grader
from harness.accuracy.score import Score
from harness.backends.base import Progress
from harness.matrix.case import Case
from harness.plugin.state import RunState, state
from harness.server.server import Server

_LOADED = pytest.StashKey[set[str]]()


def _terms(run: RunState, case: Case) -> Terms:
    option, command = run.config.option, run.reproduce(case)
    folder = [word for word in shlex.split(command) if word.startswith("--baselines=")]
    accept = shlex.join(["npu-matrix", "baseline", "accept", "results/latest", *folder])
    return Terms(
        run_folder=run.folder,
        baselines=option.baselines,
        chip=run.backend.chip or run.backend.name,
        recording=option.record,
        every_item=option.tier == "weekly",
        how_to_record=f"  {command} --record\n  {accept}",
        versions=run.backend.describe(),
    )


def pytest_matrix_prepare(state: RunState, case: Case, fixtures: Set[str]) -> None:
    if "accuracy" not in fixtures or not case.model.tasks:
        return
    terms = _terms(state, case)
    for task in due_tasks(case, terms):
        if _LOADED not in state.config.stash:
            grader = ExitStack()
            grader.enter_context(running_grader(state.folder))
            state.config.add_cleanup(grader.close)
        loaded = state.config.stash.setdefault(_LOADED, set())
        if task.name not in loaded:
            loaded.add(task.name)
            state.progress(f"loading the task {task.name}")
        assign(case, task, terms)


@pytest.fixture
def accuracy(
    request: pytest.FixtureRequest, server: Server, progress: Progress, scores: list[Score]
) -> Examiner:
    """Scores the model's tasks on the case's server."""
    return Examiner(server, _terms(state(request.config), server.case), progress, scores)
