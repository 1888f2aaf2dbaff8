import math
import random

import pytest

from harness.cards.packing import Job, aligned_groups, best_order, most_at_once, next_start, simulate

EIGHT = tuple(range(8))


@pytest.mark.parametrize(
    ("cards", "width", "groups"),
    [
        (EIGHT, 4, [(0, 1, 2, 3), (4, 5, 6, 7)]),
        (EIGHT, 3, [(0, 1, 2), (4, 5, 6)]),
        (EIGHT, 9, []),
        ((1, 2, 3, 4, 5), 2, [(2, 3), (4, 5)]),
        ((2, 3, 4, 5), 4, [(2, 3, 4, 5)]),
        ((0, 2, 4, 6), 2, [(0, 2), (4, 6)]),
    ],
)
def test_groups_are_aligned_wherever_the_visible_cards_allow(cards, width, groups):
    assert aligned_groups(cards, width) == groups


def test_a_wide_job_reserves_the_group_that_frees_soonest():
    start, reserved = next_start([Job("wide", 4, 10)], EIGHT, {0: math.inf, 5: 30})
    assert start is None
    assert (reserved.cards, reserved.opens_in) == ((4, 5, 6, 7), 30)


def test_only_a_job_that_ends_in_time_borrows_reserved_cards():
    queue = [Job("wide", 8, 100), Job("long", 2, 31), Job("short", 2, 30)]
    start, _ = next_start(queue, EIGHT, {0: 30})
    assert (start.job.name, start.cards) == ("short", (2, 3))


def test_nothing_borrows_from_a_group_that_is_overdue():
    assert next_start([Job("wide", 8, 100), Job("short", 1, 1)], EIGHT, {0: 0})[0] is None


def test_the_order_is_longest_first_unless_another_ends_sooner():
    short, long = Job("short", 2, 1), Job("long", 1, 5)
    assert best_order([short, long], 8) == [long, short]


@pytest.mark.parametrize("seed", range(6))
def test_random_mixes_pack_close_to_the_lower_bound(seed):
    dice = random.Random(seed)
    jobs = [Job(str(n), dice.choice([1, 2, 2, 4, 8]), dice.uniform(100, 1500)) for n in range(40)]
    bound = sum(job.width * job.seconds for job in jobs) / 16
    assert 1 <= simulate(best_order(jobs, 16), 16) / bound < 1.08


def test_no_more_workers_than_can_hold_cards_together():
    assert most_at_once([Job(str(n), width, 1) for n, width in enumerate([8, 4, 2, 2, 2])], 8) == 3
