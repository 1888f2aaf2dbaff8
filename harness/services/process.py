"""Owns a server's processes: takes them down, and says why."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from harness.diagnose.triage import Cause
from harness.errors import HarnessError
from harness.files import write_atomically
from harness.secrets import hide
from harness.services.blame import Ending, describe, find_cause
from harness.services.errors import ServerFault
from harness.services.tree import ProcessTree
from harness.terminal import printable

# `npu_matrix_engine.plugin` has it print a process's stacks; any other process ignores it.
_STACK_SIGNAL = signal.SIGURG
_STACK_SECONDS = 0.2

logger = logging.getLogger(__name__)


class ServerProcess:
    """A server from its start to its one fault. Any thread may end it; the first to do so names the fault."""

    def __init__(self, tree: ProcessTree, hang_up: Callable[[], None]) -> None:
        self.tree = tree
        self.log = Path(tree.spec.log)
        self.served_from: int | None = None  # the log's size when the server was last known to be well
        self.ending: Ending | None = None  # stays None if it was only stopped
        self.fault: ServerFault | None = None
        self._hang_up = hang_up
        self._lock = threading.Lock()

    def mark_ready(self) -> None:
        self.served_from = 0
        with contextlib.suppress(OSError):  # the log may be gone
            self.served_from = self.log.stat().st_size

    def raise_if_gone(self) -> None:
        if self.tree.ended.is_set():
            self.fail_as_ended()
        with self._lock:
            if self.fault:
                raise self.fault.with_traceback(None)

    def processes(self) -> list[psutil.Process]:
        return self.tree.processes()

    def save_stacks(self) -> list[str]:
        """Write each process's Python stacks beside the log, and return the lines that say where."""
        with contextlib.suppress(OSError):  # the disk may be full, or the log gone
            if stacks := collect_stacks(self.tree.processes(), self.log):
                path = self.log.with_name("stacks.txt")
                write_atomically(path, stacks)
                return [f"Stacks: {path}"]
        return []

    def find_cause(self, ending: Ending) -> Cause | None:
        """Return the cause, or None if the log cannot be read."""
        try:
            return find_cause(ending, self.log, self.served_from)
        except (OSError, HarnessError):
            return None

    def fail_as_ended(self, reported: Cause | None = None) -> ServerFault:
        """Return the fault of a server whose main process has ended."""
        return self.fail(
            Ending(self.tree.how_it_ended(), from_outside=self.tree.was_killed(), reported=reported)
        )

    def fail(self, ending: Ending) -> ServerFault:
        """Take the server down, and return the fault that every later request raises."""
        with self._lock:
            if not self.fault:
                self._hang_up()  # first, since taking stacks wakes a stopped worker, which could answer
                self.ending = ending
                self.fault = self._explain(ending)  # now, before the errors of a shutdown follow the real one
                logger.debug("%s", self.fault)
                self.tree.stop()
            return self.fault

    def stop(self) -> None:
        """Return once every process, socket, temporary file and shared segment of the server is gone."""
        with self._lock:
            self.fault = self.fault or ServerFault("The server has been stopped.")
            self._hang_up()
            gone = self.tree.stop()
        if not gone:
            raise HarnessError(
                f"Processes of the server (pid {self.tree.pid}) outlived SIGKILL, as when a driver hangs. "
                "Its cards stay leased until they end."
            )

    def _explain(self, ending: Ending) -> ServerFault:
        if self.served_from is None:
            lines = [f"The server {ending.what} before it was ready."]
        else:
            lines = [f"The server {ending.what}."]
        cause = self.find_cause(ending)
        lines += describe(cause)
        if ending.frozen:
            lines += self.save_stacks()
        lines.append(f"Log: {self.log}")
        return ServerFault(printable(hide(self.tree.spec.secrets, "\n".join(lines))), cause)


def collect_stacks(processes: list[psutil.Process], log: Path) -> str:
    """Return each process's Python stacks, which it prints to the log even from inside a native call."""
    sections = []
    with log.open(errors="replace") as output:
        # Stopped ones come last, since they must be let go on, which changes what the others wait for.
        for process in sorted(processes, key=is_stopped):
            output.seek(0, os.SEEK_END)
            with contextlib.suppress(psutil.Error):
                process.send_signal(_STACK_SIGNAL)
                process.resume()
            time.sleep(_STACK_SECONDS)
            if "(most recent call first)" in (stacks := output.read()):
                sections.append(f"==== {title(process)}\n{stacks}")
    return "\n".join(sections)


def is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def title(process: psutil.Process) -> str:
    try:
        return f"{process.name()}, pid {process.pid}"
    except psutil.Error:
        return f"pid {process.pid}"
