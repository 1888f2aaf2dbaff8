"""Gets each case its reference, and gives the checks their workloads and oracle."""

from collections.abc import Set
from pathlib import Path
from typing import Any

import pytest

from harness.cards.leases import Lease
from harness.checks import recorded
from harness.checks.host import HostReference
from harness.checks.oracle import Oracle
from harness.checks.peer import choose_peer, peer_reference
from harness.checks.reference import Reference, measure_reference
from harness.checks.workloads import Workloads
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.plugin.state import RunState, state
from harness.server.server import Server

# Of the case that this process is running: its reference or why it has none, and its workloads.
_REFERENCE = pytest.StashKey[Reference | str]()
_WORKLOADS = pytest.StashKey[Workloads]()


def pytest_matrix_prepare(state: RunState, case: Case, fixtures: Set[str]) -> None:
    if "oracle" in fixtures and not _recorded(state, case):
        _host(state, case).compute(state.progress)


def pytest_matrix_before_launch(state: RunState, case: Case, lease: Lease, fixtures: Set[str]) -> None:
    state.config.stash[_REFERENCE] = _find(state, case, lease) if "oracle" in fixtures else "none was needed"


@pytest.fixture
def workloads(request: pytest.FixtureRequest, server: Server) -> Workloads:
    """What to send to the server. Answers are shared by the checks of a case."""
    stash = request.config.stash
    if _WORKLOADS not in stash or stash[_WORKLOADS].server is not server:
        found = stash[_REFERENCE]
        stash[_WORKLOADS] = Workloads(server, found.tokens if isinstance(found, Reference) else ())
    return stash[_WORKLOADS]


@pytest.fixture
def oracle(request: pytest.FixtureRequest, server: Server, measured: dict[str, Any]) -> Oracle:
    """Compares logprobs, within the noise of this model and dtype."""
    found = request.config.stash[_REFERENCE]
    return Oracle.of(server, found.noise if isinstance(found, Reference) else None, measured)


@pytest.fixture
def reference(request: pytest.FixtureRequest, case: Case, workloads: Workloads, oracle: Oracle) -> Reference:
    """What the model should compute. It never comes from the server under test."""
    run, found = state(request.config), request.config.stash[_REFERENCE]
    recording = run.config.option.record and not _host(run, case).load()
    if recording:
        stack = ", ".join(f"{name} {version}" for name, version in run.backend.describe().items())
        own = measure_reference(workloads, f"recorded from {case.id} on {stack}")
        recorded.offer(
            case, own, run.case_folder(case), emulated=run.backend.emulated, reroutes=oracle.reroutes
        )
    if isinstance(found, str):
        if recording:
            pytest.skip("recorded the first reference; `npu-matrix baseline accept` keeps it")
        raise HarnessError(found)
    return found


def _find(run: RunState, case: Case, lease: Lease) -> Reference | str:
    host = _host(run, case)
    if reference := _recorded(run, case) or host.load():
        return reference
    try:
        peer = choose_peer(run.planner, case)
        if not peer:
            raise HarnessError("this host can run the model in no other graph mode or layout.")

        def start() -> Server:
            run.progress(f"{case.id}: launching {peer.id} as its reference")
            folder = run.case_folder(case) / "reference"
            return run.starter.start(peer, lease.cards[: peer.cards], lease.fds, folder, run.progress)

        return peer_reference(run.backend, peer, _weights(run, case), start, run.folder / "references")
    except HarnessError as error:
        return (
            f"{case.id} has no reference.\nNone is recorded for {case.model_name} in {case.dtype}.\n"
            f"Transformers gives none: {host.obstacle()}.\nNo other case serves: {error}\n"
            "On a stack that you trust, run it with --record and then `npu-matrix baseline accept`."
        )


def _recorded(run: RunState, case: Case) -> Reference | None:
    """A run that records is about to replace it."""
    return (
        None
        if run.config.option.record
        else recorded.find(case, run.config.option.baselines, emulated=run.backend.emulated)
    )


def _host(run: RunState, case: Case) -> HostReference:
    return HostReference(run.backend, case, _weights(run, case), run.folder / "references")


def _weights(run: RunState, case: Case) -> Path:
    return run.backend.fetch_model(case, run.progress)
