"""Hands a run's jobs their cards, in turn with the other runs on the host."""

import math
import os
import socket
import time
from collections import defaultdict
from collections.abc import Mapping

import psutil

from harness.cards.host import UNHEALTHY, Host, Obstacle
from harness.cards.leases import POLL_SECONDS, Claim, Lease, LockFolder, wait_seconds
from harness.cards.packing import Group, Job, Placement, aligned_groups, next_start
from harness.errors import HarnessError
from harness.platforms.platform import Platform
from harness.terminal import Progress


class Dispatcher:
    """Every case gets its cards here: in a serial run by `wait_for`, and under xdist by `poll`."""

    def __init__(self, platform: Platform, limit: int | None, progress: Progress) -> None:
        self.queue: list[Job] = []  # in order of priority
        self._locks = LockFolder()
        self.host = Host(platform, self._locks)
        self.capacity = min(len(self.host.cards), limit or len(self.host.cards))
        self._progress = progress
        self._timeout = wait_seconds()
        self._run = f"{psutil.Process().username()}@{socket.gethostname()}, pid {os.getpid()}"
        self._leases: list[Lease] = []
        self.cards_of: dict[str, tuple[int, ...]] = {}  # by job name: its last lease
        self._turn: tuple[Job, int] | None = None  # the job that waits, and since when
        self._stalled_at: float | None = None
        self._said = ""

    def poll(self) -> tuple[Job, Lease | HarnessError] | None:
        """Remove a job from the queue, with its cards or the reason why it will never get any."""
        self._leases = [lease for lease in self._leases if lease.fds]
        since = self._turn[1] if self._turn else time.time_ns()
        obstacles = self.host.obstacles(since)
        if refusal := self._unfit(self.queue[0]):
            return self._dequeue(self.queue[0]), refusal
        busy_for = {card: obstacle.seconds for card, obstacle in obstacles.items()}
        start, reserved = next_start(self.queue, self._window(obstacles), busy_for)
        self._reserve(reserved, since)
        if start and (lease := self._take(start)):
            self._stalled_at, self._said = None, ""
            return self._dequeue(start.job), lease
        if not (start or self._leases) and (refusal := self._stall(obstacles)):
            return self._dequeue(self.queue[0]), refusal
        return None

    def wait_for(self, job: Job) -> Lease:
        self.queue = [job]
        try:
            while not (answer := self.poll()):
                time.sleep(POLL_SECONDS)
        finally:
            self._give_up_turn()
        if isinstance(answer[1], HarnessError):
            raise answer[1]
        return answer[1]

    def can_hold(self, width: int) -> bool:
        """Return whether a job of this width would ever get cards."""
        return self._unfit(Job("", width, 0)) is None

    def close(self) -> None:
        self._give_up_turn()
        for lease in self._leases:
            lease.release()

    def _give_up_turn(self) -> None:
        self._turn = None
        self._locks.withdraw()

    def _window(self, obstacles: Mapping[int, Obstacle]) -> Group:
        """The cards that the run may use: under a limit, the freest group that has those it holds."""
        held = {card for lease in self._leases for card in lease.cards}
        windows = aligned_groups(tuple(self.host.cards), self.capacity)
        return min(
            (window for window in windows if held.issubset(window)),
            key=lambda window: sorted((obstacles[c].seconds for c in window if c in obstacles), reverse=True),
        )

    def _take(self, placement: Placement) -> Lease | None:
        lease = self._locks.take([self.host.cards[card] for card in placement.cards], self._claim(placement))
        if lease:
            self._leases.append(lease)
            self.cards_of[placement.job.name] = lease.cards
            for card in lease.cards:
                self.host.saw_leased(card)
        return lease

    def _reserve(self, placement: Placement | None, since: int) -> None:
        if placement is None:
            return
        self._turn = placement.job, since
        if placement.opens_in == math.inf:  # Others may as well use the rest of the group.
            self._locks.withdraw()
        else:
            self._locks.reserve(since, self._claim(placement))

    def _claim(self, placement: Placement) -> Claim:
        until = time.time() + placement.opens_in + placement.job.seconds
        lock_names = [self.host.cards[card].lock_name for card in placement.cards]
        return Claim(f"{placement.job.name} ({self._run})", until, lock_names)

    def _dequeue(self, job: Job) -> Job:
        self.queue.remove(job)
        if self._turn and self._turn[0] == job:
            self._give_up_turn()
        return job

    def _unfit(self, job: Job) -> HarnessError | None:
        if job.width > self.capacity:
            return HarnessError(f"{job.name} needs {_count(job)}, but this run has {self.capacity}.")
        faults = {card: UNHEALTHY for card in self.host.cards if not self.host.cards[card].healthy}
        if any(
            faults.keys().isdisjoint(group) for group in aligned_groups(tuple(self.host.cards), job.width)
        ):
            return None
        return HarnessError(f"{job.name} needs {_count(job)}, but {_describe(faults)}.")

    def _stall(self, obstacles: Mapping[int, Obstacle]) -> HarnessError | None:
        """Nothing of this run is running or can start: say why, and in the end give up."""
        job, why = self.queue[0], _describe(obstacles)
        self._stalled_at = self._stalled_at or time.monotonic()
        if time.monotonic() - self._stalled_at >= self._timeout:
            return HarnessError(
                f"{job.name} did not get {_count(job)} within {self._timeout} s: {why}. "
                "NPU_MATRIX_WAIT sets how many seconds a run waits."
            )
        if why != self._said:
            self._said = why
            self._progress(f"{job.name} waits for {_count(job)}: {why}")
        return None


def _count(job: Job) -> str:
    return "a card" if job.width == 1 else f"{job.width} aligned cards"


def _describe(obstacles: Mapping[int, Obstacle]) -> str:
    cards_by_reason = defaultdict(list)
    for card, obstacle in sorted(obstacles.items()):
        cards_by_reason[obstacle.why].append(str(card))
    return "; ".join(
        f"cards {', '.join(cards)} are {why}" if cards[1:] else f"card {cards[0]} is {why}"
        for why, cards in cards_by_reason.items()
    )
