"""What stands between a run and each card: a lease, a reservation, an outsider or a fault."""

import math
import time
from typing import NamedTuple

from harness.cards.leases import LockFolder
from harness.errors import HarnessError
from harness.platforms.platform import Card, Platform

REREAD_SECONDS = 5.0  # each reading runs npu-smi
SETTLE_SECONDS = 60.0  # for the driver to free the memory of processes that have gone


class Obstacle(NamedTuple):
    why: str  # completes "card 3 is ..."
    seconds: float  # until it should clear; infinite if there is no telling


UNHEALTHY = Obstacle("unhealthy", math.inf)


class Host:
    def __init__(self, platform: Platform, locks: LockFolder) -> None:
        self._platform = platform
        self._locks = locks
        self.cards = {card.id: card for card in sorted(platform.cards(), key=lambda card: card.id)}
        self._read_at = time.monotonic()
        self._unreadable = ""
        self._leased_at = dict.fromkeys(self.cards, -math.inf)

    def obstacles(self, waiting_since: int) -> dict[int, Obstacle]:
        """By card. A card without one was seen idle after its last lease ended."""
        found = {}
        for card in self.cards.values():
            if claim := self._locks.holder(card):
                self.saw_leased(card.id)
                found[card.id] = Obstacle(f"leased to {claim.who}", max(claim.until - time.time(), 0))
        unleased = self.cards.keys() - found.keys()
        stale = time.monotonic() - self._read_at > REREAD_SECONDS
        if any(stale or self._leased_at[card] >= self._read_at for card in unleased):
            self._reread()
        reservations = self._locks.reservations_before(waiting_since)
        for card in (self.cards[card] for card in unleased):
            if obstacle := self._condition(card):
                found[card.id] = obstacle
            elif claim := next((c for c in reservations if card.lock_name in c.lock_names), None):
                found[card.id] = Obstacle(f"reserved for {claim.who}", max(claim.until - time.time(), 0))
        return found

    def saw_leased(self, card: int) -> None:
        self._leased_at[card] = time.monotonic()

    def _reread(self) -> None:
        try:
            self.cards |= {card.id: card for card in self._platform.cards() if card.id in self.cards}
            self._unreadable = ""
        except HarnessError as error:  # npu-smi can fail for a moment while a device is being opened
            self._unreadable = str(error)
        self._read_at = time.monotonic()

    def _condition(self, card: Card) -> Obstacle | None:
        if self._unreadable:
            return Obstacle(f"in an unknown state ({self._unreadable})", 0)
        if not card.healthy:
            return UNHEALTHY
        if not card.busy:
            return None
        if time.monotonic() - self._leased_at[card.id] < SETTLE_SECONDS:
            return Obstacle("still holding the memory of its last case", 0)
        return Obstacle("in use by a program that holds no lease", math.inf)
