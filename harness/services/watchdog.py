"""Tells a frozen server from a slow one. /health cannot: it answers 200 while a worker hangs."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Hashable, Iterator
from pathlib import Path

import psutil

from harness.diagnose.signatures import announces_death
from harness.errors import HarnessError
from harness.services.blame import Ending
from harness.services.client import Client
from harness.services.process import ServerProcess, is_stopped, title

STALL_VARIABLE = "NPU_MATRIX_STALL_SECONDS"

# A process that a signal has stopped explains a stall, so there is no need to wait it out.
_STOPPED_SECONDS = 3.0

LONGEST_SECONDS = 3600  # for a start or a request, however busy the server looks
LOADING_FACTOR = 4  # times the stall limit, for work that yields no tokens: starting, sleeping, reloading
PEEK_SECONDS = 2.0
_LOOK_SECONDS = 0.5
_LAST_WORDS_SECONDS = 2.0  # for a dead engine's traceback to reach the log

# vLLM's own, a pair's prefillers', and the external launcher's.
_WORK_COUNTS = re.compile(
    r"^(?:(?:prefill_)?vllm:prompt_tokens|vllm:generation_tokens|npu_matrix:steps)_total\b.*$", re.M
)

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

    def verdict(self, signs: Hashable, processes: list[psutil.Process], timeout: float) -> str | None:
        """What is wrong, if anything."""
        # A compiler that comes and goes is at work, too.
        signs = (signs, frozenset(process.pid for process in processes))
        if signs != self._signs:
            self._signs = signs
            self.reset()
        stopped = [title(process) for process in processes if is_stopped(process)]
        if self.still_for < (min(timeout, _STOPPED_SECONDS) if stopped else timeout):
            return None
        why = f"{', '.join(stopped)} is stopped" if stopped else f"{STALL_VARIABLE} sets the limit"
        return f"froze: it made no progress for {self.still_for:.0f} s ({why})"


class Watcher:
    """A thread that fails the server when it ends, logs its engine's death, or stalls with work to do."""

    def __init__(self, process: ServerProcess, client: Client, stall: float) -> None:
        self.stall = stall
        self.tail = LogTail(process.log)
        self.tails = [self.tail]  # the logs that show progress during a start
        self._process = process
        self._client = client
        self._watchdog = Watchdog()
        self._factors: list[float] = []  # one entry for each wait under way
        threading.Thread(target=self._watch, daemon=True).start()

    @contextlib.contextmanager
    def watched(self, factor: float = 1) -> Iterator[None]:
        """Fail the server if it stalls inside this block for ``factor`` times the stall limit."""
        self._process.raise_if_gone()
        self._factors.append(factor)
        try:
            yield
        finally:
            self._factors.remove(factor)
            self._watchdog.reset()

    def _watch(self) -> None:
        while not self._process.tree.ended.wait(_LOOK_SECONDS):
            self.tail.read()
            if self.tail.died_at is None:
                self._look_for_stall()
            elif time.monotonic() > self.tail.died_at + _LAST_WORDS_SECONDS:
                self._process.fail(Ending("logged a fatal error"))
        self._process.fail_as_ended()

    def _look_for_stall(self) -> None:
        factor = max(self._factors, default=0)
        if not factor:
            self._watchdog.reset()
            return
        if self._watchdog.still_for <= _LOOK_SECONDS:
            return
        signs = self._signs_of_life()
        limit = factor * self.stall
        if signs == ():  # with its statistics turned off, a long answer looks just like a freeze
            limit = LONGEST_SECONDS
        processes = self._process.processes()
        if verdict := self._watchdog.verdict(signs, processes, limit):
            stopped = any(is_stopped(process) for process in processes)
            self._process.fail(Ending(verdict, frozen=True, from_outside=stopped))

    def _signs_of_life(self) -> Hashable:
        if self._process.served_from is None:
            return sum(tail.lines_of_progress for tail in self.tails)
        # Not the log: a frozen server goes on writing statistics to it.
        metrics = self._client.peek("/metrics", PEEK_SECONDS)
        if metrics is None:
            return None
        return tuple(_WORK_COUNTS.findall(metrics))
