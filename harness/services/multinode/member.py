"""Who this host is in its group, and its connection to the other side."""

import contextlib
import hashlib
import ipaddress
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from harness.engines.engine import Engine
from harness.errors import HarnessError
from harness.matrix.case import Case

SILENCE_SECONDS = 30.0  # after which the other side counts as dead

Message = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Member:
    hosts: int
    rank: int
    leader: str  # a name or an address
    port: int
    wait_seconds: float  # for the other side to appear

    @classmethod
    def from_environment(cls, port: int, wait_seconds: float) -> "Member":
        """A LeaderWorkerSet gives its pods these variables. Elsewhere, the user sets them."""
        names = "LWS_GROUP_SIZE", "LWS_WORKER_INDEX", "LWS_LEADER_ADDRESS"
        hosts, rank, leader = (os.environ.get(name, "").strip() for name in names)
        if not (hosts.isdecimal() and rank.isdecimal() and int(rank) < int(hosts) and leader):
            raise HarnessError(
                f"set {names[0]} to the number of hosts, {names[1]} to this one's rank (from 0, the leader) "
                f"and {names[2]} to the leader's address. They are '{hosts}', '{rank}' and '{leader}'."
            )
        return cls(int(hosts), int(rank), leader, port, wait_seconds)

    def listen(self) -> socket.socket:
        address = self._keep_trying(lambda: socket.gethostbyname(self.leader))
        try:
            return socket.create_server((address, self.port))
        except OSError as error:
            raise HarnessError(
                f"the leader cannot listen on {address}:{self.port}: {error.strerror}."
            ) from None

    def connect(self) -> socket.socket:
        return self._keep_trying(
            lambda: socket.create_connection((socket.gethostbyname(self.leader), self.port), 5)
        )

    def _keep_trying(self, attempt: Callable[[], T]) -> T:
        """A pod's name enters DNS some time after the pod starts, and hosts start in any order."""
        deadline = time.monotonic() + self.wait_seconds
        while True:
            try:
                return attempt()
            except OSError as error:
                if time.monotonic() >= deadline:
                    where = f"{self.leader}:{self.port}"
                    raise HarnessError(
                        f"no leader at {where} within {self.wait_seconds:g} s: {error}."
                    ) from None
            time.sleep(0.2)


def fingerprint(engine: Engine, case: Case) -> dict[str, str]:
    """What must be the same on every host. The settings are hashed, since they may hold secrets."""
    settings = json.dumps([case.serve, case.additional_config, case.env], sort_keys=True)
    return {**engine.describe(), "matrix": hashlib.sha256(settings.encode()).hexdigest()[:8]}


def interface_of(address: str) -> str:
    if ipaddress.ip_address(address).is_loopback:
        address = "127.0.0.1"  # the only one of them that is listed
    interfaces = psutil.net_if_addrs()
    return next(name for name in interfaces if any(each.address == address for each in interfaces[name]))


class LinkLost(HarnessError):
    """Its message completes a sentence about the other side."""


class Link:
    """Connects the leader and one follower: lines of JSON, and a pulse that shows life."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(SILENCE_SECONDS)
        self.address: str = connection.getsockname()[0]
        self.peer: str = connection.getpeername()[0]
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._pulse, daemon=True).start()

    def send(self, **message: Any) -> None:
        # A failure shows in `receive`, which both sides always have under way.
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Message:
        try:
            for line in self._lines:
                if message := json.loads(line):
                    return dict(message)
        except TimeoutError:
            raise LinkLost(f"has been silent for {SILENCE_SECONDS:g} s") from None
        except (OSError, TypeError, ValueError):  # reset, or cut in the middle of a line
            pass
        raise LinkLost("closed its connection")

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._connection.close()

    def _pulse(self) -> None:
        while not self._closed.wait(SILENCE_SECONDS / 10):
            self.send()
