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


@pytest.mark.check(order=80, may_damage=True, needs={"logprobs", "sleep"})
def test_waking(
    workloads: Workloads, oracle: LogprobComparator, accuracy: AccuracyEvaluator, tier: str
) -> None:
    with accuracy.assert_no_drop():
        check_sleep_cycles(workloads, oracle, more_cycles={"pr": 0, "nightly": 4, "weekly": 12}[tier])


@pytest.mark.check(order=80, may_damage=True, when=lambda case: case.expect == "refusal")
def test_refusal_to_wake(server: Server) -> None:
    check_wake_is_refused(server)
