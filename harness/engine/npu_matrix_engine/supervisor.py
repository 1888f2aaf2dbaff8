"""Stands between the harness and a server, so that nothing of the server outlives its case.

It talks over one socket, the channel. The harness sends the card leases and one order, and closes
its end (or dies) to have everything taken down. The supervisor answers in JSON lines: the process
ids, the server's exit status, and that all is clear.

The server writes to a pipe, which the supervisor copies to the log without the secrets.

There are two supervisors, one the child of the other. Each adopts orphans, holds the leases and
clears up when the other dies, so a SIGKILL of either leaks nothing.

A cold start runs this file as a script, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import re
import select
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

_PR_SET_CHILD_SUBREAPER = 36
_F_SETPIPE_SZ = 1031
_PIPE_BYTES = 1 << 20
_MOST_DESCRIPTORS = 253  # that Linux passes in one message
_TICK_SECONDS = 0.05
_INNER_SECONDS = 2.0

# Segments that Python, torch, OpenMP and vLLM make for one server. A driver's may be shared, so they stay.
_SHARED_MEMORY = Path("/dev/shm")
_PRIVATE_SEGMENT = re.compile(r"psm_|sem\.mp-|torch_|__KMP_REGISTERED_LIB_|VLLM_|.*-cpushm")


def supervise(channel: socket.socket) -> dict[str, Any]:
    """Returns the order, and only in the process that is to become the server."""
    os.setsid()
    _, leases, _, _ = socket.recv_fds(channel, 1, _MOST_DESCRIPTORS)
    with channel.makefile("rb") as lines:
        order: dict[str, Any] = json.loads(lines.readline())
    _redirect_output(os.open(order["log"], os.O_WRONLY | os.O_APPEND))
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    Path(order["scratch"]).mkdir(mode=0o700)

    output, server_output = os.pipe()
    log = _Log(output, order["secrets"])

    outer = os.getpid()
    _adopt_orphans()
    if inner := os.fork():
        _guard(inner, channel, order, log, outer=None)
    _adopt_orphans()
    if server := os.fork():
        _tell(channel, supervisor=outer, server=server)
        log.start()
        _guard(server, channel, order, log, outer=outer)

    os.close(output)
    _redirect_output(server_output)
    channel.close()
    for lease in leases:  # should both supervisors be killed, the cards still count as taken
        os.set_inheritable(lease, True)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(order["scratch"])
    return order


def _redirect_output(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def _adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _tell(channel: socket.socket, **news: int) -> None:
    with contextlib.suppress(OSError):  # the harness may be dead
        channel.sendall(json.dumps(news).encode() + b"\n")


def _guard(
    child: int, channel: socket.socket, order: dict[str, Any], log: _Log, outer: int | None
) -> NoReturn:
    segments = _Segments()
    try:
        while not select.select([channel], [], [], _TICK_SECONDS)[0] and outer in (None, os.getppid()):
            segments.note_new()
            if (status := _reap().get(child)) is not None:
                if outer:
                    log.flush()  # the harness reads the last words as soon as it hears
                    _tell(channel, status=status)
                else:
                    log.start()  # in the place of the inner supervisor
                break
    finally:
        segments.claim()
        if outer is None:  # the inner supervisor holds the log's unfinished line, so let it finish first
            _wait_for(child, order["grace"] + _INNER_SECONDS)
        _end_descendants(order["grace"])
        log.flush()
        segments.remove()
        shutil.rmtree(order["scratch"], ignore_errors=True)
        _tell(channel, clear=True)
        os._exit(0)


def _wait_for(child: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with contextlib.suppress(ChildProcessError):  # it has been reaped already
        while not os.waitpid(child, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 10)


def _reap() -> dict[int, int]:
    """The exit status of each child that has ended; negative for a signal."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (result := os.waitpid(-1, os.WNOHANG))[0]:
            ended[result[0]] = os.waitstatus_to_exitcode(result[1])
    return ended


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for process in Path("/proc").iterdir():
        if process.name.isdecimal():
            with contextlib.suppress(OSError, IndexError):  # it has just ended
                parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
                children.setdefault(parent, []).append(int(process.name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _signal_all(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _end_descendants(grace: float) -> None:
    """Has no deadline: while a process is stuck in the driver, its cards must stay leased."""
    kill_at = time.monotonic() + grace
    if grace:
        for number in (signal.SIGTERM, signal.SIGCONT):
            _signal_all(_descendants(), number)
    while left := _descendants():
        overdue = time.monotonic() - kill_at
        if overdue >= 0:
            _signal_all(left, signal.SIGKILL)
        time.sleep(1 if overdue > 10 else _TICK_SECONDS / 5)
        _reap()


class _Log:
    """Copies the server's output to the supervisor's own, which is the log, and hides the secrets in it."""

    _LONGEST_SECRET = 1 << 14

    def __init__(self, pipe: int, secrets: str) -> None:
        self._pipe = pipe
        self._secrets = re.compile(secrets.encode(errors="surrogateescape"))
        self._held = b""  # an unfinished line, which may end in half a secret
        self._lock = threading.Lock()
        os.set_blocking(pipe, False)
        with contextlib.suppress(OSError):  # over the user's quota, the pipe keeps its usual size
            fcntl.fcntl(pipe, _F_SETPIPE_SZ, _PIPE_BYTES)

    def start(self) -> None:
        threading.Thread(target=self._copy, daemon=True).start()

    def flush(self) -> None:
        """Write all that the server has written so far, even an unfinished line."""
        with self._lock:
            self._read()
            self._write(len(self._held))

    def _copy(self) -> None:
        # The supervisors keep the pipe's other end open, so this never meets the end of the file.
        while select.select([self._pipe], [], []):
            with self._lock:
                self._read()
                self._write(self._safe_end())

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._held += os.read(self._pipe, _PIPE_BYTES)

    def _safe_end(self) -> int:
        """Return how much can be written without cutting a secret in two."""
        line = max(self._held.rfind(b"\n"), self._held.rfind(b"\r")) + 1
        if len(self._held) - line < 4 * self._LONGEST_SECRET:
            return line
        end = len(self._held) - self._LONGEST_SECRET
        for secret in self._secrets.finditer(self._held, line):
            # A login is known by the "://" before it and the "@" after it, so those stay with it.
            if secret.start() - 3 < end <= secret.end():
                return secret.end() + 1
        return end

    def _write(self, end: int) -> None:
        clean = self._secrets.sub(b"***", self._held[:end])
        self._held = self._held[end:]
        with contextlib.suppress(OSError):  # a full disk must not stop the server
            while clean:
                clean = clean[os.write(1, clean) :]


class _Segments:
    """The server's shared memory, noted while it runs: a process that crashes takes the evidence along."""

    _SETTLE_SECONDS = 0.5  # between a segment's creation and its mapping

    def __init__(self) -> None:
        self._known = self._listed()
        self._changed_at: float | None = None
        self._ours: set[Path] = set()

    @staticmethod
    def _listed() -> set[Path]:
        return {path for path in _SHARED_MEMORY.glob("*") if _PRIVATE_SEGMENT.match(path.name)}

    def note_new(self) -> None:
        if self._changed_at is None:
            listed = self._listed()
            self._changed_at = time.monotonic() if listed - self._known else None
            self._known = listed
        elif time.monotonic() > self._changed_at + self._SETTLE_SECONDS:
            self._changed_at = None
            self.claim()

    def claim(self) -> None:
        # By inode, because a semaphore is mapped under a temporary name.
        inodes: set[int] = set()
        for pid in _descendants():
            with contextlib.suppress(OSError):
                mappings = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
                inodes.update(int(line.split()[4]) for line in mappings if b" /dev/shm/" in line)
        for path in self._listed():
            with contextlib.suppress(OSError):
                if path.stat().st_ino in inodes:
                    self._ours.add(path)

    def remove(self) -> None:
        for path in self._ours:
            with contextlib.suppress(OSError):
                path.unlink()


if __name__ == "__main__":
    cold = supervise(socket.socket(fileno=int(sys.argv[1])))
    os.execve(cold["command"][0], cold["command"], cold["env"])
