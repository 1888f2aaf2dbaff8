"""Gives the checks their workloads, oracle and reference."""

from collections.abc import Set
from typing import Any

import pytest

from harness.cards.leases import Lease
from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.plugin.state import RunState, state
from harness.references.choice import Choice, References
from harness.references.data import Reference
from harness.references.language import check_language
from harness.services.server import Server

_REFERENCES = pytest.StashKey[References]()
# Of the case that this process is running.
_CHOICE = pytest.StashKey[Choice]()
_WORKLOADS = pytest.StashKey[Workloads]()
_RECORDED = pytest.StashKey[Case]()


def pytest_matrix_prepare(state: RunState, case: Case, fixtures: Set[str]) -> None:
    if "oracle" in fixtures:
        _references(state).prepare(case)


def pytest_matrix_before_launch(state: RunState, case: Case, lease: Lease, fixtures: Set[str]) -> None:
    def start(peer: Case) -> Server:
        state.progress(f"{case.id}: launching {peer.id} as its reference")
        folder = state.case_folder(case) / "reference"
        return state.starter.start(peer, lease.cards[: peer.cards], lease.fds, folder, state.progress)

    state.config.stash[_CHOICE] = Choice(problem="No check of this case asked for a reference.")
    if "oracle" in fixtures:
        state.config.stash[_CHOICE] = _references(state).choose(case, start)


@pytest.fixture
def workloads(request: pytest.FixtureRequest, server: Server) -> Workloads:
    """What to send to the server. Answers are shared by the checks of a case."""
    stash = request.config.stash
    if _WORKLOADS not in stash or stash[_WORKLOADS].server is not server:
        found = stash[_CHOICE].reference
        stash[_WORKLOADS] = Workloads(server, found.tokens if found else ())
    return stash[_WORKLOADS]


@pytest.fixture
def reference_choice(request: pytest.FixtureRequest, server: Server) -> Choice:
    """Where the case's reference came from, and whether a better one was lost."""
    return request.config.stash[_CHOICE]


@pytest.fixture
def oracle(
    server: Server, reference_choice: Choice, measured: dict[str, Any], not_judged: list[str]
) -> LogprobComparator:
    """Compares logprobs, within the noise of this model and dtype."""
    found = reference_choice.reference
    return LogprobComparator.of(server, found.noise if found else None, measured, not_judged)


@pytest.fixture
def reference(
    request: pytest.FixtureRequest,
    case: Case,
    workloads: Workloads,
    oracle: LogprobComparator,
    reference_choice: Choice,
) -> Reference:
    """What the model should compute. It never comes from the server under test."""
    run = state(request.config)
    recording = run.config.option.record and not reference_choice.independent
    if recording and run.config.stash.get(_RECORDED, None) is not case:
        run.config.stash[_RECORDED] = case
        if not reference_choice.reference:  # so test_logprobs, which would do this, is skipped
            check_language(workloads, oracle)
        _references(run).record(workloads, oracle, run.case_folder(case))
    if reference_choice.reference:
        return reference_choice.reference
    if recording:
        pytest.skip("recorded the first reference; `npu-matrix baseline accept` keeps it")
    raise HarnessError(reference_choice.problem)


def _references(run: RunState) -> References:
    stash, option = run.config.stash, run.config.option
    if _REFERENCES not in stash:
        folder = run.folder / "references"
        stash[_REFERENCES] = References(
            run.planner, option.baselines, folder, run.progress, recording=option.record
        )
    return stash[_REFERENCES]
