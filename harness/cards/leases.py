"""The lock folder, through which every run on a host sees the others.

A card is leased while any process holds an flock on its file, so a lease dies with its last
holder. A waiting run posts a reservation, which runs that began to wait later respect.
Two more files keep timed checks apart from all other work.
"""

import contextlib
import fcntl
import json
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.errors import HarnessError
from harness.platforms.platform import Card
from harness.terminal import Progress

# Not under TMPDIR, which differs between users.
DEFAULT_FOLDER = "/tmp/npu-matrix-locks"
# A suspended run stops renewing its reservation, which must not hold up the others.
RESERVATION_SECONDS = 30
POLL_SECONDS = 0.1
DEFAULT_WAIT_SECONDS = 3600


class Claim(NamedTuple):
    """What others are told about a lease or a reservation."""

    who: str = "another process"
    until: float = 0.0  # Unix seconds; an estimate
    lock_names: Sequence[str] = ()


@dataclass
class Lease:
    cards: tuple[int, ...]
    fds: tuple[int, ...]  # a process that inherits these holds the cards until it exits

    def release(self) -> None:
        # Closed, never unlocked: that would also free the copies that supervisors hold.
        fds, self.fds = self.fds, ()
        for fd in fds:
            os.close(fd)


class LockFolder:
    def __init__(self) -> None:
        self.path = Path(os.environ.get("NPU_MATRIX_LOCKS") or DEFAULT_FOLDER)
        self._reservation: tuple[Path, int] | None = None

    def holder(self, card: Card) -> Claim | None:
        fd = self.open(f"{card.lock_name}.lock")
        try:
            return None if _try_lock(fd, fcntl.LOCK_EX) else _read(fd)
        finally:
            os.close(fd)

    def take(self, cards: Sequence[Card], claim: Claim) -> Lease | None:
        """All of the cards or none. The locks end up shared, so that a worker can `join` them."""
        lease = self._lock(cards, fcntl.LOCK_EX)
        for fd in lease.fds if lease else ():
            _write(fd, claim)
            fcntl.flock(fd, fcntl.LOCK_SH)
        return lease

    def join(self, cards: Sequence[Card]) -> Lease | None:
        """A second hold on cards that the caller knows to have been taken for it."""
        return self._lock(cards, fcntl.LOCK_SH)

    def reserve(self, since: int, claim: Claim) -> None:
        """Post or renew this run's one reservation. `since` is when it began to wait, in Unix nanoseconds."""
        if not (self._reservation and self._reservation[0].exists()):
            self.withdraw()
            name = f"{since}-{uuid.uuid4().hex}.wait"
            self._reservation = self.path / name, self.open(name)
        _try_lock(self._reservation[1], fcntl.LOCK_SH)
        _write(self._reservation[1], claim)

    def withdraw(self) -> None:
        if self._reservation:
            (path, fd), self._reservation = self._reservation, None
            path.unlink(missing_ok=True)
            os.close(fd)

    def reservations_before(self, since: int) -> list[Claim]:
        claims = []
        for path in sorted(self.path.glob("*.wait")):
            if path.name >= str(since):
                break
            # Its owner may withdraw it at any moment.
            with contextlib.suppress(OSError), path.open() as file:
                if time.time() - path.stat().st_mtime > RESERVATION_SECONDS:
                    path.unlink()
                elif not _try_lock(file.fileno(), fcntl.LOCK_EX):
                    claims.append(_read(file.fileno()))
        return claims

    def _lock(self, cards: Sequence[Card], mode: int) -> Lease | None:
        lease = Lease(tuple(card.id for card in cards), ())
        with contextlib.ExitStack() as undo:
            undo.callback(lease.release)
            for card in cards:
                lease.fds += (self.open(f"{card.lock_name}.lock"),)
                if not _try_lock(lease.fds[-1], mode):
                    return None
            undo.pop_all()
        return lease

    def open(self, name: str) -> int:
        """Whatever the umask, every user may use what this creates."""
        flags = os.O_RDWR | os.O_NOFOLLOW
        try:
            with contextlib.suppress(FileExistsError):
                self.path.mkdir(parents=True)
                self.path.chmod(0o777)
            try:
                fd = os.open(self.path / name, flags | os.O_CREAT | os.O_EXCL)
            except FileExistsError:
                return os.open(self.path / name, flags)
            os.fchmod(fd, 0o666)
            return fd
        except OSError as error:
            raise HarnessError(
                f"Cannot lock cards: {error.filename}: {error.strerror}. "
                "Set NPU_MATRIX_LOCKS to a folder that every run on this host can write."
            ) from None


class HostLock:
    """Lets a timed check have the host to itself. Each process of a run has one.

    All work holds `work.lock` shared, and a timed check holds it alone. The timed check first takes
    `timing.lock`, which stops new work from starting, so it waits only for the work that is under way.
    """

    def __init__(self, progress: Progress) -> None:
        self._folder = LockFolder()
        self._progress = progress
        self._shared: int | None = None

    def share(self, who: str) -> None:
        """Wait until nothing is timed, and keep it so until `release`. Never wait for cards meanwhile."""
        if self._shared is None:
            timing = self._wait_for("timing.lock", fcntl.LOCK_SH, who)
            try:
                self._shared = self._wait_for("work.lock", fcntl.LOCK_SH, who)
            finally:
                os.close(timing)

    def release(self) -> None:
        if self._shared is not None:
            os.close(self._shared)
            self._shared = None

    @contextlib.contextmanager
    def alone(self, who: str) -> Iterator[None]:
        """Wait until no other work is under way, and let none start inside this block. Then `share`."""
        self.release()
        with contextlib.ExitStack() as held:
            timing = self._wait_for("timing.lock", fcntl.LOCK_EX, who)
            held.callback(os.close, timing)
            _write(timing, Claim(f"the timing of {who} (pid {os.getpid()})", time.time()))
            held.callback(os.close, self._wait_for("work.lock", fcntl.LOCK_EX, who))
            yield
        self.share(who)

    def _wait_for(self, name: str, mode: int, who: str) -> int:
        """Return the locked file. The limit on waiting starts anew whenever another timed check begins."""
        with contextlib.ExitStack() as undo:
            fd = self._folder.open(name)
            undo.callback(os.close, fd)
            holder, deadline = None, 0.0
            while not _try_lock(fd, mode):
                time.sleep(POLL_SECONDS)
                if (claim := _read(fd)) != holder:
                    holder, deadline = claim, time.monotonic() + wait_seconds()
                    what = claim.who if name == "timing.lock" else "other checks to end, before it is timed"
                    self._progress(f"{who} waits for {what}")
                elif time.monotonic() > deadline:
                    raise HarnessError(
                        f"{who} waited {wait_seconds()} s for {what}. "
                        "NPU_MATRIX_WAIT sets how many seconds a run waits."
                    )
            undo.pop_all()
        return fd


def wait_seconds() -> int:
    """Return how long a run waits for cards, or for its turn on the host."""
    text = os.environ.get("NPU_MATRIX_WAIT", "").strip() or str(DEFAULT_WAIT_SECONDS)
    if not text.isdecimal():
        raise HarnessError(f"NPU_MATRIX_WAIT must be a whole number of seconds, not '{text}'.")
    return int(text)


def _try_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write(fd: int, claim: Claim) -> None:
    with contextlib.suppress(OSError):  # On a full disk the lock still holds, with no name on it.
        os.ftruncate(fd, os.pwrite(fd, json.dumps(claim).encode(), 0))


def _read(fd: int) -> Claim:
    try:
        return Claim(*json.loads(os.pread(fd, os.fstat(fd).st_size, 0)))
    except (ValueError, TypeError):  # half written, or locked by another program
        return Claim()
