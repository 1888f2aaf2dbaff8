"""The servers of one case on our build and on the other one, which speed checks start more than once."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from harness.cards.leases import HostLock
from harness.errors import HarnessError
from harness.services.deployment import MAIN, Deployment, retry_once
from harness.services.server import Server
from harness.services.starter import Starter

OTHER = "against"  # the service of the other build


class OtherBuildError(HarnessError):
    """The other build went wrong. That says nothing of ours, so it never fails a case."""


class Builds:
    """Restarts the services `MAIN` and `OTHER`, and keeps how long each start took."""

    def __init__(self, deployment: Deployment, starter: Starter, lock: HostLock) -> None:
        self.case = deployment.case
        self.progress = deployment.progress
        self.seconds_to_start: dict[str, list[float]] = {MAIN: [], OTHER: []}
        self._deployment = deployment
        self.starters = {MAIN: starter}
        self._lock = lock

    @property
    def fit_together(self) -> bool:
        return len(self._deployment.lease.cards) >= 2 * self.case.cards

    def start(self, name: str, placement: int = 0) -> Server:
        """Return a new server. The first cards are ours in placement 0, and the other build's in 1."""
        first_card = 0
        if self.fit_together and (name, placement) in ((OTHER, 0), (MAIN, 1)):
            first_card = len(self._deployment.lease.cards) - self.case.cards
        began = time.monotonic()
        server = self._deployment.start(name, self.starters[name], self.case, first_card)
        if self._deployment.lease.cards:  # the server behind --url was up already
            self.seconds_to_start[name].append(round(time.monotonic() - began, 2))
        return server

    def server(self, name: str, placement: int = 0) -> Server:
        """Return the running server, or else start one."""
        if name in self._deployment.servers:
            return self._deployment.servers[name]
        with self.using(name):
            return retry_once(self.case, partial(self.start, name, placement))

    def stop(self, name: str | None = None) -> None:
        self._deployment.stop(name)

    def alone(self) -> AbstractContextManager[None]:
        """Keep all other work of the harness on this host waiting, for the length of a block."""
        return self._lock.alone(self.case.id)

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Blame what goes wrong in this block on the other build, if `name` is that one."""
        try:
            yield
        except OtherBuildError:
            raise
        except (HarnessError, AssertionError) as error:
            if name != OTHER:
                raise
            log = self._deployment.folder / OTHER / "server.log"
            raise OtherBuildError(
                f"Cannot compare, because the other build (--against) went wrong: {error}\nIts log: {log}"
            ) from None
