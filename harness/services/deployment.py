"""The named services of one case, on the cards that it has leased."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from harness.cards.leases import Lease
from harness.matrix.case import Case
from harness.services.errors import ServerFault
from harness.services.server import Server
from harness.services.starter import Service, Starter

MAIN = "main"  # the service whose endpoint the checks see

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Deployment:
    """Starts and stops the services of a case. Most cases have one server, named `MAIN`.

    Each server has its own starter, and so its own engine, and its own settings and cards.
    """

    def __init__(self, case: Case, lease: Lease, folder: Path) -> None:
        self.case = case
        self.lease = lease
        self.folder = folder
        self.servers: dict[str, Server] = {}  # those that are ready
        self.services: dict[str, Service] = {}  # all, with a server's other hosts as "NAME/node-1" and so on

    def start(self, name: str, starter: Starter, case: Case, first_card: int = 0) -> Server:
        """Return a server for `case` that has generated a token. If this raises, nothing of it is left."""
        cards = self.lease.cards[first_card : first_card + case.cards]
        folder = self.folder if name == MAIN else self.folder / name
        logger.debug("%s: starting %s (%s) on cards %s", self.case.id, name, case.id, cards)
        try:
            server = starter.spawn(case, starter.site(case, cards, self.progress), self.lease.fds, folder)
            self.services[name] = server
            for host, service in starter.spawn_other_hosts(server).items():
                self.services[f"{name}/{host}"] = service
            server.wait_until_ready(self.progress)
        except BaseException as error:
            logger.debug("%s: %s did not start: %s", self.case.id, name, error)
            self.stop(name)
            raise
        logger.debug("%s: %s is ready at %s, pid %s", self.case.id, name, server.url, server.tree.pid)
        self.servers[name] = server
        return server

    def stop(self, only: str | None = None) -> None:
        """Stop one server with its other hosts, or else every service. One failure hinders no other."""
        with ExitStack() as stops:
            # The stack runs them in their order of starting: a server would blame a host that ended first.
            for name in reversed(list(self.services)):
                if only in (None, name.partition("/")[0]):
                    logger.debug("%s: stopping %s", self.case.id, name)
                    self.servers.pop(name, None)
                    stops.callback(self.services.pop(name).stop)

    def progress(self, text: str) -> None:
        """Show the user a line about this case."""
        show_progress(self.case, text)


def show_progress(case: Case, text: str) -> None:
    """Show the user a line that names the case."""
    logger.info(text if case.id in text else f"{case.id}: {text}")


def retry_once(
    case: Case, start: Callable[[], T], allowed: Callable[[ServerFault], bool] = lambda _: True
) -> T:
    """Return what `start` returns. Call it again only after a fault of the infrastructure."""
    try:
        return start()
    except ServerFault as fault:
        if not (fault.cause and fault.is_infrastructure and allowed(fault)):
            raise
        show_progress(case, f"retrying once after an infrastructure failure: {fault.cause.title}")
    return start()
