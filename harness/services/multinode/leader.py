"""The leader's side: it runs the ordinary suites, with a starter that spreads servers over the group."""

import contextlib
import shutil
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from harness.diagnose.triage import Cause
from harness.engines.engine import Engine
from harness.engines.launch import LaunchContext, Node, Span, node_count
from harness.errors import HarnessError
from harness.files import write_atomically
from harness.matrix.case import Case
from harness.services.blame import Ending
from harness.services.multinode.member import Link, LinkLost, Member, Message, fingerprint, interface_of
from harness.services.server import Server
from harness.services.starter import Starter, begin_log
from harness.services.tree import ProcessSpec, ProcessTree
from harness.terminal import Progress

_PARTING_SECONDS = 90  # for a follower to stop its engine and send the end of its log


class RemoteNode:
    """The service that a follower runs: its share of a server."""

    def __init__(self, link: Link, order: Message) -> None:
        self._link = link
        self._launch = order["name"]
        link.send(start=order)

    def stop(self) -> None:
        self._link.send(stop=self._launch)  # the follower obeys in turn, so before any later start


class RemoteTree(ProcessTree):
    """Stands for the processes of a pair's server that takes its requests on a follower."""

    def __init__(self, spec: ProcessSpec) -> None:
        self.spec = spec
        self.ended = threading.Event()
        self.node: RemoteNode | None = None
        self._status = {}  # no process of it is on this host

    def stop(self) -> bool:
        if self.node:
            self.node.stop()
        shutil.rmtree(self.spec.scratch, ignore_errors=True)
        self.ended.set()
        return True


def order_for(case: Case, engine: Engine, site: LaunchContext, first_card: int, rank: int) -> Message:
    """Return what a follower needs to start its share of a server. ``rank`` is its place in that server."""
    assert site.node
    return {
        "name": site.scratch.name,
        "case": case.id,
        "role": case.role,
        "fingerprint": fingerprint(engine, case),
        "cards": [first_card, first_card + len(site.cards)],
        "site": {"served_name": site.served_name, "port": site.port},
        "node": {
            "count": site.node.count,
            "rank": rank,
            "leader": site.node.leader,
            "ports": site.node.ports,
        },
        "part": site.part and asdict(site.part),
    }


class GroupStarter(Starter):
    """Starts servers over the hosts of a group, as its leader."""

    def __init__(self, engine: Engine, member: Member) -> None:
        super().__init__(engine)
        self.hosts = member.hosts
        self._member = member
        self._listener = member.listen()
        self.address = self._listener.getsockname()[0]
        self._changed = threading.Condition()
        self._links: dict[int, Link] = {}
        self._lost: dict[int, str] = {}
        self._cards: tuple[int, ...] = ()  # the latest site's; a follower uses the same places among its own
        self._late_at: float | None = None
        self._servers: dict[str, Server] = {}  # those that followers have a share in, by launch
        threading.Thread(target=self._accept, daemon=True).start()

    def site(self, case: Case, cards: tuple[int, ...], progress: Progress) -> LaunchContext:
        site = super().site(case, cards, progress)
        # Before a reference on one host, too, which would be wasted on a group that never forms.
        self._wait_for_followers(progress)
        count = node_count(case.parallel, len(cards))
        if count == 1:
            return site
        if count > self.hosts:
            raise HarnessError(
                f"{case.id} needs {count} hosts of {len(cards)} cards; the group has {self.hosts}."
            )
        executors = [each.serve.get("distributed-executor-backend") for each in (case, *case.roles.values())]
        if case.launcher != "serve" or "ray" in executors:
            raise HarnessError(f"{case.id} cannot span hosts: that takes `vllm serve` with its own executor.")
        if case.roles:  # each of its servers gets a node of its own
            self._cards = cards
            return site
        node = self.node(Span(0, count, 0, case.cards // count), 0, self._free_ports())
        return replace(site, cards=cards[: case.cards // count], node=node)

    def node(self, span: Span, leading_host: int, ports: tuple[int, int]) -> Node:
        leader, address = self._address_of(leading_host), self._address_of(span.first_host)
        interface = "" if span.first_host else interface_of(address)  # a follower knows its own
        return Node(span.hosts, 0, leader, ports, address, interface)

    def spawn(self, case: Case, site: LaunchContext, lease_fds: Sequence[int], folder: Path) -> Server:
        host = _first_host(site)
        if not host:
            return super().spawn(case, site, lease_fds, folder)
        log = folder.absolute() / "server.log"
        begin_log(log, "{}")  # the follower sends both
        tree = RemoteTree(ProcessSpec([], {**self._inherited, **case.env}, str(log), str(site.scratch), 0))
        server = Server(case, self.engine, site, tree, self.stall)
        tree.node = self._start_on(host, server, self._cards.index(site.cards[0]))
        return server

    def spawn_other_hosts(self, server: Server) -> dict[str, RemoteNode]:
        first = _first_host(server.site)
        count = server.site.node.count if server.site.node else 1
        return {f"node-{host}": self._start_on(host, server, 0) for host in range(first + 1, first + count)}

    def _start_on(self, host: int, server: Server, first_card: int) -> RemoteNode:
        order = order_for(server.case, self.engine, server.site, first_card, host - _first_host(server.site))
        with self._changed:
            self._servers = {name: each for name, each in self._servers.items() if not each.fault}
            self._servers[order["name"]] = server
            lost = self._lost.get(host)
        if lost:
            server.fail(Ending(lost, from_outside=True))
        return RemoteNode(self._links[host], order)

    def _address_of(self, host: int) -> str:
        return self._links[host].peer if host else self.address

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._listener.close()
        with self._changed:
            for link in self._links.values():
                link.send(done=True)
            self._changed.wait_for(lambda: self._lost.keys() == self._links.keys(), _PARTING_SECONDS)
        super().close()

    def _wait_for_followers(self, progress: Progress) -> None:
        def absent() -> str:
            return ", ".join(str(rank) for rank in range(1, self.hosts) if rank not in self._links)

        seconds, where = self._member.wait_seconds, f"{self.address}:{self._member.port}"
        self._late_at = self._late_at or time.monotonic() + seconds
        with self._changed:
            if absent():
                progress(f"waiting at {where} for node {absent()}")
            if not self._changed.wait_for(lambda: not absent(), self._late_at - time.monotonic()):
                raise HarnessError(
                    f"node {absent()} did not join the leader at {where} within {seconds:g} s."
                )
            for what in self._lost.values():
                raise HarnessError(f"The group {what}.")

    def _free_ports(self) -> tuple[int, int]:
        with (
            socket.create_server((self.address, 0)) as first,
            socket.create_server((self.address, 0)) as second,
        ):
            return first.getsockname()[1], second.getsockname()[1]

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link = Link(self._listener.accept()[0])
                threading.Thread(target=self._attend, args=(link,), daemon=True).start()

    def _attend(self, link: Link) -> None:
        with contextlib.closing(link), contextlib.suppress(LinkLost):
            rank = link.receive().get("rank")
            with self._changed:
                if not isinstance(rank, int) or not 0 < rank < self.hosts or rank in self._links:
                    link.send(refused=f"its group of {self.hosts} has no free rank {rank}")
                    return
                self._links[rank] = link
                self._changed.notify_all()
            try:
                while True:
                    self._take(rank, link.receive())
            except LinkLost as lost:
                self._lose(rank, f"lost node {rank}, which {lost}")
            except OSError as error:
                self._lose(rank, f"cannot keep the files of node {rank}: {error.strerror}")

    def _take(self, rank: int, message: Message) -> None:
        server = self._servers.get(message.get("of", ""))
        if not server:  # the last words of an earlier launch
            return
        log = server.folder / f"node-{rank}.log"
        if rank == _first_host(server.site):
            log = server.log
            if "command" in message:
                write_atomically(log.with_name("command.json"), message["command"])
        if "log" in message:
            with log.open("a", encoding="utf-8") as file:
                file.write(message["log"])
        if "evidence" in message and not server.fault:  # the scratch folder goes with the server
            write_atomically(
                server.site.scratch / "evidence" / Path(message["evidence"]).name, message["text"]
            )
        if "ended" in message:
            cause = None
            if message.get("cause"):
                cause = Cause(**{**message["cause"], "line": None})  # the line is not in the leader's log
            what = f"lost node {rank}, {message['ended']} (see {log})"
            server.fail(Ending(what, from_outside=message.get("from_outside", False), reported=cause))

    def _lose(self, rank: int, what: str) -> None:
        with self._changed:
            self._lost[rank] = what
            servers = list(self._servers.values())
            self._changed.notify_all()
        for server in servers:
            server.fail(Ending(what, from_outside=True))


def _first_host(site: LaunchContext) -> int:
    return site.part.host if site.part else 0
