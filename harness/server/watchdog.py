"""Tells a frozen server from a slow one. /health cannot: it answers 200 while a worker hangs."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Hashable
from pathlib import Path

import psutil

from harness.errors import HarnessError
from harness.triage.signatures import announces_death

STALL_VARIABLE = "NPU_MATRIX_STALL_SECONDS"

# A process that a signal has stopped explains a stall, so there is no need to wait it out.
_STOPPED_SECONDS = 3.0

# `npu_matrix_engine.plugin` has it print a process's stacks; any other process ignores it.
_STACK_SIGNAL = signal.SIGURG
_STACK_SECONDS = 0.2

_LINE_BYTES = 1 << 16
# What vLLM writes at intervals while a worker does not answer.
_WAITING = re.compile(r"No available shared memory broadcast block|Waiting for .* core engine proc")


def stall_seconds(default: float) -> float:
    text = os.environ.get(STALL_VARIABLE) or str(default)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise HarnessError(f"{STALL_VARIABLE} must be a number of seconds above 0, not '{text}'.")


class LogTail:
    """What a growing log has said so far. It reads each line once, and keeps only the last."""

    def __init__(self, log: Path) -> None:
        self.last_line = ""
        self.lines_of_progress = 0
        self.died_at: float | None = None  # when it first said that the engine is dead
        self._log = log
        self._offset = 0

    def read(self) -> None:
        with contextlib.suppress(OSError), self._log.open("rb") as file:  # the log may be gone
            file.seek(self._offset)
            while data := file.readline(_LINE_BYTES):
                self._note(data.decode(errors="replace").strip())
            self._offset = file.tell()

    def _note(self, line: str) -> None:
        if not line:
            return
        self.last_line = line.splitlines()[-1]  # a progress bar redraws its line
        if not _WAITING.search(line):
            self.lines_of_progress += 1
        if self.died_at is None and announces_death(line):
            self.died_at = time.monotonic()


class Watchdog:
    """Is shown signs of life, such as a count of tokens, and times how long none has changed."""

    def __init__(self) -> None:
        self._signs: Hashable = None
        self._moved_at = time.monotonic()

    @property
    def still_for(self) -> float:
        return time.monotonic() - self._moved_at

    def reset(self) -> None:
        self._moved_at = time.monotonic()

    def verdict(self, signs: Hashable, processes: list[psutil.Process], patience: float) -> str | None:
        """What is wrong, if anything."""
        # A compiler that comes and goes is at work, too.
        signs = (signs, frozenset(process.pid for process in processes))
        if signs != self._signs:
            self._signs = signs
            self.reset()
        stopped = [_title(process) for process in processes if is_stopped(process)]
        if self.still_for < (min(patience, _STOPPED_SECONDS) if stopped else patience):
            return None
        why = f"{', '.join(stopped)} is stopped" if stopped else f"{STALL_VARIABLE} sets the limit"
        return f"froze: it made no progress for {self.still_for:.0f} s ({why})"


def collect_stacks(processes: list[psutil.Process], log: Path) -> str:
    """Each process's Python stacks, which it prints to the log even from inside a native call."""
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
                sections.append(f"==== {_title(process)}\n{stacks}")
    return "\n".join(sections)


def is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _title(process: psutil.Process) -> str:
    try:
        return f"{process.name()}, pid {process.pid}"
    except psutil.Error:
        return f"pid {process.pid}"
