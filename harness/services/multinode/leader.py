"""The leader's side: it runs the ordinary suites, with a starter that spreads servers over the group."""

import contextlib
import socket
import threading
import time
from dataclasses import replace
from pathlib import Path

from harness.diagnose.triage import Cause
from harness.engines.engine import Engine
from harness.engines.launch import LaunchContext, node_count
from harness.errors import HarnessError
from harness.files import write_atomically
from harness.matrix.case import Case
from harness.services.blame import Ending
from harness.services.multinode.member import Link, LinkLost, Member, Message, fingerprint
from harness.services.server import Server
from harness.services.starter import Starter
from harness.terminal import Progress

_PARTING_SECONDS = 90  # for a follower to stop its engine and send the end of its log


class RemoteNode:
    """The service that a follower runs: its share of a server."""

    def __init__(self, link: Link, order: Message) -> None:
        self._link = link
        link.send(start=order)

    def stop(self) -> None:
        self._link.send(stop=True)  # the follower obeys in turn, so before any later start


class GroupStarter(Starter):
    """Starts servers over the hosts of a group, as its leader."""

    def __init__(self, engine: Engine, member: Member) -> None:
        super().__init__(engine)
        self.hosts = member.hosts
        self._member = member
        self._listener = member.listen()
        self._address: str = self._listener.getsockname()[0]
        self._changed = threading.Condition()
        self._links: dict[int, Link] = {}
        self._lost: dict[int, str] = {}
        self._late_at: float | None = None
        self._server: Server | None = None  # the latest that spans hosts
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
        if case.launcher != "serve" or case.serve.get("distributed-executor-backend") == "ray":
            raise HarnessError(f"{case.id} cannot span hosts: that takes `vllm serve` with its own executor.")
        node = self._member.node(count, self._address, self._free_ports(), self._address)
        return replace(site, cards=cards[: case.cards // count], node=node)

    def spawn_other_hosts(self, server: Server) -> dict[str, RemoteNode]:
        if not (node := server.site.node):
            return {}
        order = {
            "case": server.case.id,
            "fingerprint": fingerprint(server.engine, server.case),
            "name": server.name,
            "count": node.count,
            "leader": node.leader,
            "ports": node.ports,
        }
        with self._changed:
            self._server = server
            lost = dict(self._lost)
        nodes = {}
        for rank in range(1, node.count):
            if rank in lost:
                server.fail(Ending(lost[rank], from_outside=True))
            nodes[f"node-{rank}"] = RemoteNode(self._links[rank], order)
        return nodes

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

        seconds, where = self._member.wait_seconds, f"{self._address}:{self._member.port}"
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
            socket.create_server((self._address, 0)) as first,
            socket.create_server((self._address, 0)) as second,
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
        server = self._server
        if not server or message.get("of") != server.name:  # the last words of an earlier launch
            return
        log = server.folder / f"node-{rank}.log"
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
            server = self._server
            self._changed.notify_all()
        if server:
            server.fail(Ending(what, from_outside=True))
