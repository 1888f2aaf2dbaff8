import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.planning.cover import Grid, TooManyTuples, cover


def tuples_of(rows, strength):
    return {pairs for row in rows for pairs in itertools.combinations(enumerate(row), strength)}


def in_order(sizes):
    return [range(size) for size in sizes]


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(1, 4), st.randoms(use_true_random=False)
)
def test_a_cover_holds_every_feasible_tuple_and_no_spare_row(sizes, strength, random):
    grid, strength = Grid(sizes), min(strength, len(sizes))
    mask = random.getrandbits(math.prod(sizes))
    valid = [row for bit, row in enumerate(itertools.product(*in_order(sizes))) if mask >> bit & 1]
    pinned = valid[: random.randint(0, 2)]

    rows = cover(grid, mask, strength, pinned, in_order(sizes))

    assert set(rows) <= set(valid)
    assert tuples_of(rows + pinned, strength) == tuples_of(valid, strength)
    for spare in rows:
        others = [row for row in rows + pinned if row != spare]
        assert tuples_of(others, strength) != tuples_of(valid, strength)


@pytest.mark.parametrize(("strength", "most"), [(1, 6), (2, 36)])
def test_a_cover_stays_near_the_fewest_rows_possible(strength, most):
    sizes = [5, 6, 3, 3, 3]
    assert len(cover(Grid(sizes), Grid(sizes).everything, strength, [], in_order(sizes))) <= most


def test_a_cover_with_too_many_tuples_is_refused():
    sizes = [2] * 18
    with pytest.raises(TooManyTuples):
        cover(Grid(sizes), Grid(sizes).everything, 9, [], in_order(sizes))
