"""Decides what starts next, and where. No clock, locks or pytest in here."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Group = tuple[int, ...]

# Past this many jobs, the gaps at the end of a run are too small a share to be worth simulating.
SIMULATION_LIMIT = 100


@dataclass(frozen=True)
class Job:
    name: str
    width: int
    seconds: float  # an estimate


@dataclass(frozen=True)
class Placement:
    job: Job
    cards: Group
    opens_in: float = 0.0  # seconds


@functools.cache
def aligned_groups(cards: Group, width: int) -> list[Group]:
    """Runs of consecutive cards that start at a multiple of the width, rounded up to a power of two.

    These never straddle the two dies of a card or the halves of a host. Where the user has
    made no such run visible, the visible cards are grouped in their order.
    """
    if not width:
        return [()]
    stride = _stride(width)
    runs = [cards[start : start + width] for start in range(len(cards) - width + 1)]
    return [run for run in runs if run[0] % stride == 0 and run[-1] - run[0] < width] or runs[::stride]


def width_of_two(width: int) -> int:
    """Return the width of a group that begins with one aligned group of this width, and ends with another."""
    return _stride(width) + width


def _stride(width: int) -> int:
    return 1 << (width - 1).bit_length()


def next_start(
    queue: Sequence[Job], cards: Group, busy_for: Mapping[int, float]
) -> tuple[Placement | None, Placement | None]:
    """What may start now, and what is reserved.

    `busy_for` maps each taken card to the seconds that it should stay so. The first job that
    does not fit reserves the group that frees soonest. Later jobs may borrow from that group
    only if they should be done by then: an overrun delays the waiting job but cannot starve it.
    """
    free = {
        width: [group for group in aligned_groups(cards, width) if busy_for.keys().isdisjoint(group)]
        for width in {job.width for job in queue}
    }
    reserved: Placement | None = None
    for job in queue:
        for group in free[job.width]:
            if not reserved or job.seconds <= reserved.opens_in or set(reserved.cards).isdisjoint(group):
                return Placement(job, group), reserved
        if not reserved and (groups := aligned_groups(cards, job.width)):
            opens_in, group = min((max(busy_for.get(card, 0.0) for card in g), g) for g in groups)
            reserved = Placement(job, group, opens_in)
    return None, reserved


def best_order(jobs: Sequence[Job], cards: int) -> list[Job]:
    """Longest first, unless giving width some weight ends the run sooner in a simulation."""

    def ordered(weight: float) -> list[Job]:
        return sorted(jobs, key=lambda job: (-job.seconds * job.width**weight, -job.width, job.name))

    if len(jobs) > SIMULATION_LIMIT:
        return ordered(0)
    return min(map(ordered, (0, 0.25, 0.5, 0.75, 1, 8)), key=lambda order: simulate(order, cards))


def simulate(order: Sequence[Job], cards: int) -> float:
    """The seconds that the jobs would take on an idle host, were the estimates exact."""
    queue, now = list(order), 0.0
    free_at = dict.fromkeys(range(cards), 0.0)
    while True:
        busy_for = {card: end - now for card, end in free_at.items() if end > now}
        start, reserved = next_start(queue, tuple(free_at), busy_for)
        if start:
            queue.remove(start.job)
            free_at |= dict.fromkeys(start.cards, now + start.job.seconds)
        elif reserved:
            now = min(free_at[card] for card in busy_for)
        else:
            return max(free_at.values())


def most_at_once(jobs: Sequence[Job], cards: int) -> int:
    return sum(used <= cards for used in itertools.accumulate(sorted(job.width for job in jobs)))
