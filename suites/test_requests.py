"""A request ends where it should, and one that is cut short or refused harms no other."""

from typing import Any

import pytest

from harness.api import (
    LogprobComparator,
    Workloads,
    check_aborts,
    check_bad_requests,
    check_endings,
    check_pause,
    check_preemption,
)


@pytest.mark.check(order=47)
def test_endings(workloads: Workloads, measured: dict[str, Any]) -> None:
    check_endings(workloads, measured)


@pytest.mark.check(order=48, needs={"metrics", "streaming"})
def test_aborts(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_aborts(workloads, oracle)


@pytest.mark.check(order=48.5, needs={"metrics", "streaming"})
def test_preemption(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_preemption(workloads, oracle)


@pytest.mark.check(order=49, needs="api_server")
def test_bad_requests(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_bad_requests(workloads, oracle)


@pytest.mark.check(order=77, may_damage=True, needs="streaming", tiers=("nightly", "weekly"))
def test_pause(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_pause(workloads, oracle)
