import queue
import threading

import pytest

from harness.cards.leases import HostLock
from harness.cards.packing import width_of_two
from harness.errors import HarnessError


def test_a_timed_check_waits_for_work_under_way_and_holds_back_new_work():
    events = queue.Queue()
    working, timed, later = (HostLock(events.put) for _ in range(3))

    def time_it():
        with timed.alone("b"):
            events.put("b is timed")
        timed.release()

    def work():
        later.share("c")
        events.put("c works")
        later.release()

    working.share("a")
    threading.Thread(target=time_it, daemon=True).start()
    assert events.get(timeout=30) == "b waits for other checks to end, before it is timed"
    threading.Thread(target=work, daemon=True).start()
    assert events.get(timeout=30).startswith("c waits for the timing of b (pid")
    working.release()
    assert [events.get(timeout=30) for _ in range(2)] == ["b is timed", "c works"]


def test_the_wait_has_a_deadline_and_leaves_no_lock_behind(monkeypatch):
    monkeypatch.setenv("NPU_MATRIX_WAIT", "0")
    working, timed = HostLock(print), HostLock(print)
    working.share("a")
    with (
        pytest.raises(HarnessError, match=r"b waited 0 s for other checks.*NPU_MATRIX_WAIT"),
        timed.alone("b"),
    ):
        pass
    timed.share("b")
    timed.release()
    working.release()


def test_both_builds_get_an_aligned_group():
    assert [width_of_two(width) for width in (1, 2, 3, 4)] == [2, 4, 7, 8]
