"""The harness's end of the channel to a supervisor; see `npu_matrix_engine.supervisor`."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import psutil

from harness.files import ENGINE_PATH
from harness.secrets import secret_pattern

_START_SECONDS = 300  # a warm interpreter may still be importing
_STOP_SECONDS = 60
_SENT_FROM_OUTSIDE = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)


@dataclass(frozen=True)
class ProcessSpec:
    command: list[str]  # an interpreter, "-m", a module and its arguments
    env: dict[str, str]
    log: str
    scratch: str  # the supervisor makes and removes it
    grace: float  # seconds from SIGTERM to SIGKILL

    @property
    def secrets(self) -> str:
        """Return the regular expression for what the log must not show."""
        return secret_pattern(self.env, self.command)


def new_supervisor() -> socket.socket:
    """The channel to a supervisor that will run its order in a new interpreter."""
    ours, theirs = socket.socketpair()
    script = ENGINE_PATH / "npu_matrix_engine" / "supervisor.py"
    with theirs:
        detach([sys.executable, "-I", "-S", str(script)], theirs)
    return ours


def detach(command: list[str], endpoint: socket.socket, env: dict[str, str] | None = None) -> None:
    """Runs a process that is given a socket's descriptor as its last argument, and that ends by itself."""
    process = subprocess.Popen(
        [*command, str(endpoint.fileno())],
        env=env,
        cwd="/",
        pass_fds=[endpoint.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    threading.Thread(target=process.wait, daemon=True).start()


class ProcessTree:
    """A server's processes, from the order to start them until the last is gone."""

    def __init__(self, channel: socket.socket, spec: ProcessSpec, lease_fds: Sequence[int]) -> None:
        """Returns once the server has a `pid`, or will never have one."""
        self.spec = spec
        self.ended = threading.Event()  # the server has; its workers may take a moment more
        self._channel = channel
        self._status: dict[str, int] = {}
        self._status_received = threading.Event()
        self._listener = threading.Thread(target=self._listen, args=(lease_fds,), daemon=True)
        self._listener.start()
        try:
            self._status_received.wait(_START_SECONDS)
        finally:
            if self.pid is None:
                self.stop()

    @property
    def pid(self) -> int | None:
        return self._status.get("server")

    def how_it_ended(self) -> str:
        status = self._status.get("status")
        if status is None:
            return "lost its supervisor"
        return f"exited with code {status}" if status >= 0 else f"was killed by signal {-status}"

    def was_killed(self) -> bool:
        """Return whether something outside the server has ended it."""
        status = self._status.get("status")
        return self.ended.is_set() and (status is None or -status in _SENT_FROM_OUTSIDE)

    def processes(self) -> list[psutil.Process]:
        if self.pid is None or self.ended.is_set():
            return []
        try:
            return psutil.Process(self.pid).parent().children(recursive=True)  # type: ignore[union-attr]
        except psutil.Error:
            return []

    def stop(self) -> bool:
        """Whether all is gone. If not, the supervisor keeps trying, and keeps the cards leased."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        self._listener.join(_STOP_SECONDS)
        return not self._listener.is_alive()

    def _listen(self, lease_fds: Sequence[int]) -> None:
        with self._channel, contextlib.suppress(OSError), self._channel.makefile("rb") as lines:
            socket.send_fds(self._channel, [b"\n"], lease_fds)
            spec = {**asdict(self.spec), "secrets": self.spec.secrets}
            self._channel.sendall(json.dumps(spec).encode() + b"\n")
            for line in lines:
                self._status.update(json.loads(line))
                self._status_received.set()
                if "status" in self._status:
                    self.ended.set()
        if "clear" not in self._status:  # both supervisors were killed
            with contextlib.suppress(KeyError, ProcessLookupError):
                os.killpg(self._status["supervisor"], signal.SIGKILL)
            shutil.rmtree(self.spec.scratch, ignore_errors=True)
        self.ended.set()
        self._status_received.set()
