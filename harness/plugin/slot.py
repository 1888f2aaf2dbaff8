"""The cards and the server of the case that this process is running."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness.cards.leases import Lease
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.plugin.leasing import lease_for
from harness.plugin.state import RunState
from harness.results.attempt import NotJudged
from harness.results.record import CaseFacts
from harness.services.errors import ServerFault
from harness.services.server import Server


class Slot:
    def __init__(self, run: RunState, case: Case) -> None:
        self.run = run
        self.case = case
        self.facts = CaseFacts()
        self.crash_waiver: str | None = None  # also covers the checks that the crash left without a server
        self._lease: Lease | None = None
        self._server: Server | None = None
        self._failure: BaseException | None = None
        self._check = ""  # the one that is running
        self._failed_in = ""

    def begin(self, check: str) -> None:
        """Note which check runs. A rerun of the one that lost the server gets a new server."""
        self._check = check
        if check == self._failed_in:
            self._failure, self._failed_in = None, ""
            self.stop_server()

    def progress(self, text: str) -> None:
        self.run.progress(text if self.case.id in text else f"{self.case.id}: {text}")

    def server(self) -> Server:
        if self._failure:
            raise NotJudged(f"not run, since earlier: {str(self._failure).partition(chr(10))[0]}")
        try:
            if problem := self.run.problems.get(self.case.id):
                raise HarnessError(problem)
            self._server = self._server or self._start(self._cards())
        except BaseException as error:
            self.give_up(error)
            raise
        return self._server

    def give_up(self, error: BaseException, waiver: str | None = None) -> None:
        """Leave the later checks unjudged, because of this error."""
        if self._failure is None:
            self._failure, self._failed_in = error, self._check
        if self._failed_in == self._check:
            self.crash_waiver = waiver
        if isinstance(error, ServerFault):
            self.facts.cause = self.facts.cause or error.cause

    def note_evidence(self) -> None:
        if self._server and self._server.workers:
            self.facts.evidence = [worker.as_dict() for worker in self._server.workers]

    def stop_server(self) -> None:
        if server := self._server:
            self._server = None
            with self._phase("stop"):
                server.stop()

    def close(self) -> None:
        try:
            self.stop_server()
        finally:
            if lease := self._lease:
                self._lease = None
                self.facts.ended = time.time()
                lease.release()

    def _cards(self) -> Lease:
        if self._lease is None:
            with self._phase("waiting"):
                self._lease = lease_for(self.run.config, self.case)
            self.facts.cards = list(self._lease.cards)
            self.facts.started = time.time()
            with self._phase("reference"):
                self.run.config.hook.pytest_matrix_before_launch(
                    state=self.run,
                    case=self.case,
                    lease=self._lease,
                    fixtures=self.run.fixtures_of(self.case),
                )
        return self._lease

    def _start(self, lease: Lease) -> Server:
        try:
            return self._launch(lease)
        except ServerFault as fault:
            if not fault.cause or fault.cause.kind != "infrastructure" or self.facts.retried_after:
                raise
            self.progress(f"retrying once after an infrastructure failure: {fault.cause.title}")
            self.facts.retried_after = fault.cause
        return self._launch(lease)

    def _launch(self, lease: Lease) -> Server:
        folder = self.run.case_folder(self.case)
        self.facts.log = str(folder.relative_to(self.run.folder) / "server.log")
        with self._phase("launch"):
            return self.run.starter.start(self.case, lease.cards, lease.fds, folder, self.progress)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start, phases = time.monotonic(), self.facts.phases
        try:
            yield
        finally:
            phases[name] = round(phases.get(name, 0.0) + time.monotonic() - start, 2)
