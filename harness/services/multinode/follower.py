"""A follower's side: it runs its share of each launch, and passes on what that writes."""

import tempfile
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from harness.cards.dispatcher import Dispatcher
from harness.cards.leases import Lease
from harness.cards.scheduler import job_for
from harness.engines.companions import fetch_companions
from harness.engines.launch import Node, PairPart
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.planning.planner import Planner
from harness.services.errors import ServerFault
from harness.services.multinode.member import Link, LinkLost, Member, Message, fingerprint, interface_of
from harness.services.server import Server
from harness.services.starter import Starter
from harness.terminal import Progress

_RELAY_SECONDS = 0.05
_RELAY_CHARACTERS = 1 << 16


class Follower:
    def __init__(self, member: Member, planner: Planner, progress: Progress) -> None:
        self._member = member
        self._planner = planner
        self._engine = planner.engine
        self._progress = progress

    def follow(self, case: Case, card_limit: int | None) -> None:
        """Joins only once it has the model and its cards, so that a launch never waits for them."""
        self._engine.prepare(self._progress)
        fetch_companions(case, self._engine.fetch_model(case, self._progress), self._engine)
        with ExitStack() as held:
            dispatcher = held.enter_context(
                closing(Dispatcher(self._engine.platform, card_limit, self._progress))
            )
            lease = dispatcher.wait_for(job_for(case, self._engine, dispatcher.capacity))
            held.callback(lease.release)
            self._progress(f"node {self._member.rank} joins the leader at {self._member.leader}")
            link = held.enter_context(closing(Link(self._member.connect())))
            starter = held.enter_context(closing(Starter(self._engine)))
            folder = Path(held.enter_context(tempfile.TemporaryDirectory()))  # the leader keeps the log
            engines: dict[str, ExitStack] = {}  # by launch
            link.send(rank=self._member.rank)
            while "done" not in (message := _receive(link)):
                if not (order := message.get("start")):
                    engines.pop(message["stop"], ExitStack()).close()
                    continue
                try:
                    server = self._spawn(starter, order, lease, link.address, folder / order["name"])
                except HarnessError as error:
                    link.send(of=order["name"], ended=f"which could not start its engine: {error}")
                    raise
                relay = threading.Thread(target=_relay, args=(server, link, order["name"]), daemon=True)
                relay.start()
                engine = engines[order["name"]] = held.enter_context(ExitStack())
                engine.callback(relay.join)
                engine.callback(server.stop)

    def _spawn(self, starter: Starter, order: Message, lease: Lease, address: str, folder: Path) -> Server:
        case = self._planner.case(order["case"])
        case = case.roles.get(order["role"], case)
        for part, ours in fingerprint(self._engine, case).items():
            if order["fingerprint"].get(part) != ours:
                raise HarnessError(
                    f"its {part} is {ours}, and the leader's is {order['fingerprint'].get(part)}"
                )
        first, end = order["cards"]
        if end > len(lease.cards):
            raise HarnessError(f"it needs {end} cards and has {len(lease.cards)}")
        site = replace(
            starter.site(case, lease.cards[first:end], self._progress),
            node=Node(**order["node"], address=address, interface=interface_of(address)),
            part=order["part"] and PairPart(**order["part"]),
            **order["site"],
        )
        self._progress(f"node {self._member.rank} starts its part of {case.id}")
        return starter.spawn(case, site, lease.fds, folder)


def _receive(link: Link) -> Message:
    try:
        message = link.receive()
    except LinkLost as lost:
        raise HarnessError(f"the leader {lost}, so this node has stopped.") from None
    if "refused" in message:
        raise HarnessError(f"the leader refused this node: {message['refused']}.")
    return message


def _relay(server: Server, link: Link, launch: str) -> None:
    """Sends the log and the workers' evidence to the leader as they appear, and at last why they ended."""
    link.send(of=launch, command=server.log.with_name("command.json").read_text())
    sent: set[Path] = set()
    with server.log.open(errors="replace") as log:
        ended = False
        while not ended:
            ended = server.tree.ended.wait(_RELAY_SECONDS)
            while text := log.read(_RELAY_CHARACTERS):
                link.send(of=launch, log=text)
            with suppress(FileNotFoundError):  # the scratch folder goes with the engine
                for file in set(server.site.scratch.glob("evidence/*.json")) - sent:
                    link.send(of=launch, evidence=file.name, text=file.read_text())
                    sent.add(file)
    try:
        server.raise_if_gone()
    except ServerFault as fault:
        _report_end(server, fault, link, launch)


def _report_end(server: Server, fault: ServerFault, link: Link, launch: str) -> None:
    if not server.ending:  # this node stopped it
        link.send(of=launch, ended="which stopped its engine", from_outside=True)
        return
    ended = f"whose engine {server.ending.what}"
    cause = None
    if fault.cause and fault.cause.line:
        ended += f": {fault.cause.title}"
        cause = fault.cause.model_dump()
    link.send(of=launch, ended=ended, from_outside=server.ending.from_outside, cause=cause)
