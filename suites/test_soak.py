"""The server stays right, small and quick over time."""

import pytest

from harness.api import Features, LogprobComparator, Workloads, check_batch_sizes, check_soak

pytestmark = pytest.mark.check(tiers=("nightly", "weekly"))


@pytest.mark.check(order=64)
def test_batch_sizes(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_batch_sizes(workloads, oracle)


@pytest.mark.check(order=65)
def test_soak(workloads: Workloads, oracle: LogprobComparator, tier: str) -> None:
    steps = 4000 if tier == "weekly" else 1000
    check_soak(workloads, oracle, max(steps, Features(workloads.server.case).rebalance_steps))
