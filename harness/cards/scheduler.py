"""Chooses which worker runs which case. A worker gets a case only once cards are leased for it."""

import contextlib
import ctypes
import signal
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import psutil
from pydantic import NonNegativeFloat, TypeAdapter, ValidationError

from harness.cards.dispatcher import Dispatcher
from harness.cards.leases import POLL_SECONDS, Lease, LockFolder
from harness.cards.packing import Job, best_order, most_at_once
from harness.engines.engine import Engine
from harness.errors import HarnessError
from harness.files import cache_folder, write_atomically
from harness.matrix.case import Case
from harness.platforms.platform import Card

_NO_CARDS = Job("tests that need no cards", 0, 0.0)
_PR_SET_PDEATHSIG = 1
_SECONDS_BY_ID = TypeAdapter(dict[str, NonNegativeFloat])
# Counted in looks, not by the clock, so that suspending the whole run with Ctrl-Z kills no worker.
_FROZEN_LOOKS = round(10 / POLL_SECONDS)


class Durations:
    """Cache of how long each case held its cards, used for scheduling. I/O errors are ignored."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._path = (
            cache_folder() / "durations" / f"{engine.platform.name}-{engine.platform.chip or 'any'}.json"
        )
        self.recorded = self._read()

    def seconds(self, case: Case) -> float:
        return self.recorded.get(case.id) or self._engine.estimate_seconds(case)

    def record(self, seconds_by_id: Mapping[str, float]) -> None:
        self.recorded = self._read() | dict(seconds_by_id)
        with contextlib.suppress(OSError):
            write_atomically(self._path, _SECONDS_BY_ID.dump_json(self.recorded, indent=1).decode())

    def _read(self) -> dict[str, float]:
        try:
            return _SECONDS_BY_ID.validate_json(self._path.read_bytes())
        except (OSError, ValidationError):
            return {}


def job_for(case: Case, engine: Engine, capacity: int, width: int | None = None) -> Job:
    """Return this host's part of a case. Only a multi-node case is wider: its followers lease the rest."""
    return Job(case.id, min(width or case.cards, capacity), Durations(engine).seconds(case))


def checks_by_job(
    tests: Mapping[str, Case | None],
    unprepared: Collection[str],
    engine: Engine,
    width: Callable[[Case], int],
) -> dict[Job, list[str]]:
    """Group tests, given with their cases, into jobs. A case that could not be prepared takes no card."""
    durations = Durations(engine)
    checks: dict[Job, list[str]] = {}
    for test, case in tests.items():
        job = _NO_CARDS
        if case and case.id not in unprepared:
            job = Job(case.id, width(case), durations.seconds(case))
        checks.setdefault(job, []).append(test)
    return checks


@dataclass
class Grant:
    """What the controller has leased for a job. Its fields are plain values, which a worker can receive."""

    job: str
    cards: list[dict[str, Any]] = field(default_factory=list)
    refusal: str = ""  # why the job will never get cards

    def join(self) -> Lease:
        """Return the worker's own hold on the cards."""
        if self.refusal:
            raise HarnessError(self.refusal)
        lease = LockFolder().join([Card(**fields) for fields in self.cards])
        assert lease, "the controller holds these cards, and a worker does not outlive it"
        return lease


class Scheduler:
    """The checks that are yet to finish, and the job of each busy worker. Used by the controller alone."""

    def __init__(self, dispatcher: Dispatcher, checks: Mapping[Job, list[str]]) -> None:
        self._dispatcher = dispatcher
        self._checks = checks
        self.job_of = {check: job for job, names in checks.items() for check in names}
        self._running: dict[Hashable, Job] = {}
        self._leases: dict[Hashable, Lease] = {}

    def useful_workers(self, limit: int | None) -> int:
        """Return how many jobs can ever run at once, up to the limit."""
        cards = self._dispatcher.capacity
        return min(most_at_once(list(self._checks), cards), limit or cards)

    def start(self) -> None:
        """Queue the jobs in the order that is expected to end first."""
        self._dispatcher.queue = list(best_order(list(self._checks), self._dispatcher.capacity))

    @property
    def has_pending(self) -> bool:
        return bool(self._dispatcher.queue or self._running)

    def is_busy(self, worker: Hashable) -> bool:
        return worker in self._running

    def assign(self, worker: Hashable) -> tuple[Grant, list[str]] | None:
        """Return the idle worker's next cards and checks, or None if no job can start now."""
        if not (self._dispatcher.queue and (polled := self._dispatcher.poll())):
            return None
        job, lease = polled
        self._running[worker] = job
        if isinstance(lease, HarnessError):
            return Grant(job.name, refusal=str(lease)), self._checks[job]
        self._leases[worker] = lease
        cards = [asdict(self._dispatcher.host.cards[card]) for card in lease.cards]
        return Grant(job.name, cards), self._checks[job]

    def finish_check(self, worker: Hashable) -> None:
        """Note that the worker has run one check. The job's last one frees the worker and the cards."""
        checks = self._checks[self._running[worker]]
        checks.pop(0)
        if not checks:
            del self._running[worker]
            self.release(worker)

    def release(self, worker: Hashable) -> None:
        """Give up the controller's hold on the worker's cards. A supervisor that lives on keeps its own."""
        if lease := self._leases.pop(worker, None):
            lease.release()

    def remove(self, worker: Hashable) -> str | None:
        """Return the check that died with the worker. The rest of its case starts anew."""
        job = self._running.pop(worker, None)
        if job is None:
            return None
        crashed = self._checks[job].pop(0)
        if self._checks[job]:
            self._dispatcher.queue.insert(0, job)
        return crashed

    def put_back(self, check: str) -> None:
        """Queue again the check that `remove` has just returned."""
        job = self.job_of[check]
        if not self._checks[job]:
            self._dispatcher.queue.insert(0, job)
        self._checks[job].insert(0, check)


class FrozenWorkers:
    """Kills a worker that stays stopped by a signal, since it would hold its cards for ever."""

    def __init__(self) -> None:
        self._looks: dict[psutil.Process, int] = {}  # in a row, at which it was stopped

    def watch(self, pid: int) -> None:
        self._looks[psutil.Process(pid)] = 0

    def look(self) -> None:
        """Look at each worker once. Call this every `POLL_SECONDS`."""
        for process, looks in self._looks.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._looks[process] = looks + 1 if process.status() == psutil.STATUS_STOPPED else 0
                if looks > _FROZEN_LOOKS:
                    process.kill()


def end_with_controller() -> None:
    """Have the kernel kill this worker, even frozen, when its controller ends. Its supervisor clears up."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
