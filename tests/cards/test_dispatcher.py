"""Several dispatchers in one process stand for several runs: flock tells open files apart, not processes."""

import errno
import os
import stat
import subprocess
import sys
from dataclasses import replace

import pytest

from harness.cards import host, leases
from harness.cards.dispatcher import Dispatcher
from harness.cards.packing import Job
from harness.errors import HarnessError
from harness.platforms.platform import Card


class FakePlatform:
    def __init__(self, count=4, first_physical=0):
        self.state = [Card(n, f"npu{first_physical + n}", 65536) for n in range(count)]
        self.error = None

    def cards(self):
        if self.error:
            raise HarnessError(self.error)
        return list(self.state)

    def set(self, card, **condition):
        self.state[card] = replace(self.state[card], **condition)


@pytest.fixture(autouse=True)
def locks(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_MATRIX_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv("NPU_MATRIX_WAIT", "60")
    return tmp_path / "locks"


@pytest.fixture
def platform():
    return FakePlatform()


@pytest.fixture
def said():
    return []


@pytest.fixture
def run(platform, said, request):
    def start(*widths, limit=None, platform=platform):
        dispatcher = Dispatcher(platform, limit, said.append)
        dispatcher.queue = [Job(f"case{n}", width, 100) for n, width in enumerate(widths)]
        request.addfinalizer(dispatcher.close)
        return dispatcher

    return start


def lease(dispatcher):
    answer = dispatcher.poll()
    return answer and answer[1]


def test_two_runs_get_different_cards_and_a_third_says_whom_it_waits_for(run, said):
    assert [lease(run(2)).cards, lease(run(2)).cards] == [(0, 1), (2, 3)]
    third = run(1)
    assert [lease(third), lease(third)] == [None, None]
    [line] = said
    assert line.startswith("case0 waits for a card: cards 0, 1, 2, 3 are leased to case0 (")
    assert line.endswith(f"pid {os.getpid()})")


def test_containers_agree_on_physical_cards(run):
    assert lease(run(2, platform=FakePlatform(2, first_physical=2))).cards == (0, 1)
    on_the_host = run(2, 2)
    assert [lease(on_the_host).cards, lease(on_the_host)] == [(0, 1), None]


def test_a_stream_of_narrow_cases_cannot_starve_another_runs_wide_one(run):
    narrow, wide = run(2, 2, 2), run(4)
    first, second = lease(narrow), lease(narrow)
    assert lease(wide) is None
    first.release()
    assert lease(narrow) is None
    second.release()
    assert lease(narrow) is None
    assert lease(wide).cards == (0, 1, 2, 3)


def test_runs_are_served_in_the_order_in_which_they_began_to_wait(run):
    held = lease(run(4))
    waiting = [run(4) for _ in range(3)]
    assert not any(map(lease, waiting))
    while waiting:
        held.release()
        assert not any(map(lease, reversed(waiting[1:])))
        held = lease(waiting.pop(0))
        assert held


def test_a_suspended_runs_reservation_lapses(run, locks):
    lease(run(2))
    wide, narrow = run(4), run(2)
    assert [lease(wide), lease(narrow)] == [None, None]
    os.utime(min(locks.glob("*.wait")), (0, 0))
    assert lease(narrow).cards == (2, 3)


def test_a_lease_lasts_until_the_last_process_that_inherited_it_dies(run):
    held, waiting = lease(run(4)), run(4)
    with subprocess.Popen(
        [sys.executable, "-Sc", "input()"], stdin=subprocess.PIPE, pass_fds=held.fds
    ) as heir:
        held.release()
        assert lease(waiting) is None
        heir.kill()
    assert lease(waiting)


def test_a_card_is_not_handed_on_until_its_memory_is_back(run, platform, said, monkeypatch):
    dispatcher = run(4, 4)
    held = lease(dispatcher)
    platform.set(1, busy=True)
    held.release()
    assert lease(dispatcher) is None
    assert said == ["case1 waits for 4 aligned cards: card 1 is still holding the memory of its last case"]
    platform.set(1, busy=False)
    monkeypatch.setattr(host, "REREAD_SECONDS", 0)
    assert lease(dispatcher)


def test_unhealthy_cards_and_those_of_outsiders_are_avoided(run, platform):
    platform.set(0, healthy=False)
    platform.set(1, busy=True)
    assert lease(run(1)).cards == (2,)


def test_a_case_that_waits_for_an_outsider_holds_up_nobody(run, platform):
    platform.set(0, busy=True)
    blocked = run(4, 1)
    assert lease(blocked).cards == (1,)
    assert lease(run(2)).cards == (2, 3)


def test_a_case_with_no_healthy_group_is_refused_at_once(run, platform):
    platform.set(3, healthy=False)
    assert str(lease(run(4))) == "case0 needs 4 aligned cards, but card 3 is unhealthy."


def test_a_wait_has_a_deadline_and_leaves_no_reservation(run, platform, locks, monkeypatch):
    monkeypatch.setenv("NPU_MATRIX_WAIT", "0")
    lease(run(2))
    with pytest.raises(
        HarnessError, match="wide did not get 4 aligned cards within 0 s: cards 0, 1 are leased"
    ):
        run().wait_for(Job("wide", 4, 1))
    assert not list(locks.glob("*.wait"))


def test_no_card_is_given_while_the_driver_cannot_be_read(run, platform, said):
    dispatcher = run(4, 4)
    lease(dispatcher).release()
    platform.error = "npu-smi failed"
    assert lease(dispatcher) is None
    assert "are in an unknown state (npu-smi failed)" in said[0]


def test_a_limit_counts_cards_and_does_not_name_them(run):
    first, second = run(1, 1, 1, limit=2), run(2, limit=2)
    assert [lease(first).cards, lease(second).cards] == [(0,), (2, 3)]
    second.close()
    assert [lease(first).cards, lease(first)] == [(1,), None]


def test_other_users_can_use_what_a_run_creates(run, locks):
    umask = os.umask(0o077)
    try:
        lease(run(4))
        lease(run(4))
    finally:
        os.umask(umask)
    assert stat.S_IMODE(locks.stat().st_mode) == 0o777
    assert {stat.S_IMODE(file.stat().st_mode) for file in locks.iterdir()} == {0o666}


def test_leases_hold_on_a_full_disk(run, said, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(leases.os, "pwrite", full)
    assert lease(run(4))
    assert lease(run(1)) is None
    assert said[0].endswith("are leased to another process")


def test_bad_settings_are_named(run, locks, monkeypatch):
    locks.touch()
    with pytest.raises(HarnessError, match=r"Not a directory\. Set NPU_MATRIX_LOCKS"):
        run(1).poll()
    monkeypatch.setenv("NPU_MATRIX_WAIT", "1h")
    with pytest.raises(HarnessError, match="NPU_MATRIX_WAIT must be a whole number of seconds, not '1h'"):
        run()
