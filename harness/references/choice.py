"""Which reference a case gets: a recorded one, else that of transformers, else another case's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.checks.logprobs import LogprobComparator
from harness.checks.reference import measure_reference
from harness.checks.workloads import Workloads
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.planning.planner import Planner
from harness.references import recorded
from harness.references.cache import Cache
from harness.references.data import Reference
from harness.references.other_case import PeerReferences, choose_peer
from harness.references.transformers import TransformersReference
from harness.services.server import Server
from harness.terminal import Progress


@dataclass(frozen=True)
class Choice:
    """One case's reference, and how far it can be trusted."""

    reference: Reference | None = None
    independent: bool = False  # it does not come from the engine under test
    lost: str = ""  # why transformers, which suits the case, gave none
    problem: str = ""  # why there is no reference at all


class References:
    """Gets the cases of one run their references. Each process of the run has its own."""

    def __init__(
        self, planner: Planner, baselines: Path, folder: Path, progress: Progress, *, recording: bool = False
    ) -> None:
        self._planner = planner
        self._engine = planner.engine
        self._baselines = baselines
        self._progress = progress
        self._recording = recording
        self._cache = Cache(folder)
        self._peers = PeerReferences(self._engine, self._cache, progress)

    def prepare(self, case: Case) -> None:
        """Do the work that needs no card. Call it for every case before any is launched."""
        self._peers.forget_failures()
        if not self._recorded(case):
            self._host(case).compute(self._progress)

    def choose(self, case: Case, start: Callable[[Case], Server]) -> Choice:
        """Return the best reference that can be had. ``start`` launches another case on this one's cards."""
        host = self._host(case)
        if reference := self._recorded(case) or host.load():
            return Choice(reference, independent=True)
        obstacle = host.obstacle() or "the host had too little free memory when the run began"
        lost = "" if host.unsuitable() else obstacle
        if lost:
            self._progress(f"{case.id}: no reference from transformers: {lost}")
        try:
            return Choice(self._from_peer(case, start), lost=lost)
        except HarnessError as error:
            problem = (
                f"{case.id} has no reference.\nNone is recorded for {case.model_name} in {case.dtype}.\n"
                f"Transformers gives none: {obstacle}.\nCannot use another case as the reference: {error}\n"
                "On a stack that you trust, run it with --record and then `npu-matrix baseline accept`."
            )
            return Choice(lost=lost, problem=problem)

    def record(self, workloads: Workloads, oracle: LogprobComparator, case_folder: Path) -> None:
        """Measure the server, and leave its figures for `baseline accept`."""
        case = workloads.server.case
        stack = ", ".join(f"{name} {version}" for name, version in self._engine.describe().items())
        own = measure_reference(workloads, f"recorded from {case.id} on {stack}")
        recorded.offer(
            case, own, case_folder, emulated=self._engine.platform.emulated, reroutes=oracle.reroutes
        )

    def _from_peer(self, case: Case, start: Callable[[Case], Server]) -> Reference:
        peer = choose_peer(self._planner, case)
        if not peer:
            raise HarnessError("this host can run the model in no other graph mode or layout.")
        return self._peers.get(peer, self._weights(case), lambda: start(peer))

    def _recorded(self, case: Case) -> Reference | None:
        if self._recording:  # it is about to be replaced, and `baseline accept` compares the two
            return None
        return recorded.find(case, self._baselines, emulated=self._engine.platform.emulated)

    def _host(self, case: Case) -> TransformersReference:
        return TransformersReference(self._engine, case, self._weights(case), self._cache)

    def _weights(self, case: Case) -> Path:
        return self._engine.fetch_model(case, self._progress)
