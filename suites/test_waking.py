"""The server really sleeps, and is itself again afterwards."""

import pytest

from harness.api import (
    AccuracyEvaluator,
    LogprobComparator,
    Server,
    Workloads,
    check_sleep_cycles,
    check_wake_is_refused,
)


@pytest.mark.check(order=80, may_damage=True, needs="sleep")
def test_waking(workloads: Workloads, oracle: LogprobComparator, accuracy: AccuracyEvaluator) -> None:
    with accuracy.assert_no_drop():
        check_sleep_cycles(workloads, oracle)


@pytest.mark.check(order=80, may_damage=True, when=lambda case: case.expect == "refusal")
def test_refusal_to_wake(server: Server) -> None:
    check_wake_is_refused(server)
