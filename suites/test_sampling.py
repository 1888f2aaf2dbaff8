"""Each request is sampled by its own options, whatever shares its batch."""

import pytest

from harness.api import LogprobComparator, Workloads, check_sampling, check_sampling_without_logprobs


@pytest.mark.check(order=46, needs="logprobs")
def test_sampling(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_sampling(workloads, oracle)


@pytest.mark.check(order=46.5)
def test_sampling_without_logprobs(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_sampling_without_logprobs(workloads, oracle)
