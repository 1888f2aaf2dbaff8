"""Which reference a case gets: a recorded one, else that of transformers, else another case's."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.checks.logprobs import LogprobComparator
from harness.checks.reference import measure_reference
from harness.checks.workloads import Workloads
from harness.engines.engine import versions_text
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.matrix.features import Features
from harness.planning.planner import Planner
from harness.references import recorded
from harness.references.acceptance import AcceptanceFile
from harness.references.cache import Cache
from harness.references.data import Reference
from harness.references.language import check_language
from harness.references.other_case import OtherCaseReferences, choose_other_case
from harness.references.transformers import TransformersReference
from harness.services.deployment import Deployment
from harness.services.server import Server
from harness.services.starter import Starter

_SERVICE = "reference"

logger = logging.getLogger(__name__)


@dataclass
class Choice:
    """One case's reference, and how far it can be trusted. It lasts as long as the case has its cards."""

    reference: Reference | None = None
    independent: bool = False  # it does not come from the engine under test
    lost: str = ""  # why transformers, which suits the case, gave none
    problem: str = "No check of this case needs a reference."  # why there is none at all
    recorded: bool = False  # --record has measured the case
    acceptance: AcceptanceFile | None = None  # if the case speculates
    _workloads: Workloads | None = None

    @property
    def noise(self) -> float | None:
        return self.reference.noise if self.reference else None

    def workloads_for(self, server: Server) -> Workloads:
        """Return the server's one set of workloads, whose document begins with the reference's tokens."""
        if not self._workloads or self._workloads.server is not server:
            self._workloads = Workloads(server, self.reference.tokens if self.reference else ())
        return self._workloads


class References:
    """Gets the cases of one run their references. Each process of the run has its own."""

    def __init__(self, planner: Planner, baselines: Path, run_folder: Path, recording: bool = False) -> None:
        self._planner = planner
        self._engine = planner.engine
        self._baselines = baselines
        self._recording = recording
        self._cache = Cache(run_folder / "references")
        self._other_cases = OtherCaseReferences(self._engine, self._cache)

    def prepare(self, case: Case) -> None:
        """Do the work that needs no card. Call it for every case before any is launched."""
        self._other_cases.forget_failures()
        if not self._recorded(case):
            self._transformers(case).compute()

    def choose(self, case: Case, deployment: Deployment, starter: Starter) -> Choice:
        """Return the best reference that can be had. Another case runs as a service of the deployment."""
        choice = self._best(case, deployment, starter)
        if Features(case).speculation:
            chip = self._engine.platform.baseline_chip
            choice.acceptance = recorded.find_acceptance(
                case, self._baselines, chip, recording=self._recording
            )
        return choice

    def _best(self, case: Case, deployment: Deployment, starter: Starter) -> Choice:
        transformers = self._transformers(case)
        if reference := self._recorded(case) or transformers.load():
            return Choice(reference, independent=True)
        obstacle = transformers.obstacle() or "the host had too little free memory when the run began"
        lost = "" if transformers.unsuitable() else obstacle
        if lost:
            logger.info("%s: no reference from transformers: %s", case.id, lost)
        try:
            return Choice(self._from_other_case(case, deployment, starter), lost=lost)
        except HarnessError as error:
            problem = (
                f"{case.id} has no reference.\nNone is recorded for {case.model_name} in {case.dtype}.\n"
                f"Transformers gives none: {obstacle}.\nCannot use another case as the reference: {error}\n"
                "On a stack that you trust, run it with --record and then `npu-matrix baseline accept`."
            )
            return Choice(lost=lost, problem=problem)

    def for_check(self, choice: Choice, workloads: Workloads, oracle: LogprobComparator) -> Reference | None:
        """Return the chosen reference, or None if --record has just made the first one."""
        recording = self._recording and not choice.independent
        if recording and not choice.recorded:
            choice.recorded = True
            if not choice.reference:  # so test_logprobs, which would do this, is skipped
                check_language(workloads, oracle)
            self._record(workloads, oracle)
        if not (choice.reference or recording):
            raise HarnessError(choice.problem)
        return choice.reference

    def _record(self, workloads: Workloads, oracle: LogprobComparator) -> None:
        """Measure the server, and leave its figures for `baseline accept`."""
        server, emulated = workloads.server, self._engine.platform.emulated
        stack = versions_text(self._engine.describe())
        own = measure_reference(workloads, f"recorded from {server.case.id} on {stack}")
        recorded.offer(server.case, own, server.folder, emulated=emulated, reroutes=oracle.reroutes)

    def _from_other_case(self, case: Case, deployment: Deployment, starter: Starter) -> Reference:
        other = choose_other_case(self._planner, case)
        if not other:
            raise HarnessError("this host can run the model in no other graph mode or layout.")
        return self._other_cases.get(
            other, self._weights(case), partial(_running, deployment, starter, other)
        )

    def _recorded(self, case: Case) -> Reference | None:
        if self._recording:  # it is about to be replaced, and `baseline accept` compares the two
            return None
        return recorded.find(case, self._baselines, emulated=self._engine.platform.emulated)

    def _transformers(self, case: Case) -> TransformersReference:
        return TransformersReference(self._engine, case, self._weights(case), self._cache)

    def _weights(self, case: Case) -> Path:
        return self._engine.fetch_model(case, logger.info)


@contextmanager
def _running(deployment: Deployment, starter: Starter, other: Case) -> Iterator[Server]:
    deployment.progress(f"launching {other.id} as the reference of {deployment.case.id}")
    try:
        yield deployment.start(_SERVICE, starter, other)
    finally:
        deployment.stop(_SERVICE)
