"""The named services of one case, on the cards that it has leased."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from harness.cards.leases import Lease
from harness.engines.launch import LaunchContext
from harness.matrix.case import Case
from harness.services.errors import ServerFault
from harness.services.pair import Pair, Side
from harness.services.pair_starter import server_sites, start_proxy, start_relay
from harness.services.ports import PortBlocks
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
        self.services: dict[str, Service] = {}  # all, with parts as "NAME/node-1" or "NAME/prefill"

    def start(self, name: str, starter: Starter, case: Case, first_card: int = 0) -> Server:
        """Return a server for `case` that has generated a token. If this raises, nothing of it is left."""
        cards = self.lease.cards[first_card : first_card + case.cards]
        folder = self.folder if name == MAIN else self.folder / name
        logger.debug("%s: starting %s (%s) on cards %s", self.case.id, name, case.id, cards)
        try:
            spawn = self._spawn_pair if case.roles else self._spawn
            server = spawn(name, starter, case, starter.site(case, cards, self.progress), folder)
            server.wait_until_ready(self.progress)
        except BaseException as error:
            logger.debug("%s: %s did not start: %s", self.case.id, name, error)
            self.stop(name)
            raise
        logger.debug("%s: %s is ready at %s, pid %s", self.case.id, name, server.url, server.tree.pid)
        self.servers[name] = server
        return server

    def _spawn(self, name: str, starter: Starter, case: Case, site: LaunchContext, folder: Path) -> Server:
        server = self.services[name] = starter.spawn(case, site, self.lease.fds, folder)
        for host, service in starter.spawn_other_hosts(server).items():
            self.services[f"{name}/{host}"] = service
        return server

    def _spawn_pair(self, name: str, starter: Starter, case: Case, site: LaunchContext, folder: Path) -> Pair:
        ports = self.services[f"{name}/ports"] = PortBlocks()
        sides = []
        for placed, own in server_sites(starter, case, site, ports):
            server = self._spawn(f"{name}/{placed.name}", starter, placed.case, own, folder / placed.name)
            sides.append(Side(placed, server))
        proxy = None
        if case.proxy:
            proxy = start_proxy(starter, case, site, sides, ports, folder)
            self.services[f"{name}/proxy"] = proxy[0]
        pair = self.services[name] = start_relay(starter, case, site, sides, proxy, folder)
        return pair

    def stop(self, only: str | None = None) -> None:
        """Stop one server with its parts, or else every service. One failure hinders no other."""
        with ExitStack() as stops:
            # The stack runs each whole before its parts: it would blame a part that ended first.
            for name in reversed(sorted(self.services, key=lambda name: name.count("/"))):  # noqa: C413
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
