"""A decoder takes the KV of its prefiller, and the KV is right."""

from typing import Any

import pytest

from harness.api import Case, LogprobComparator, Workloads, check_hand_off, check_transferred_kv


def is_pair(case: Case) -> bool:
    return bool(case.roles)


@pytest.mark.check(order=22, when=is_pair)
def test_hand_off(workloads: Workloads, measured: dict[str, Any], not_judged: list[str]) -> None:
    check_hand_off(workloads, measured, not_judged)


@pytest.mark.check(order=23, when=is_pair, needs={"logprobs", "prompt_logprobs"})
def test_transferred_kv(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_transferred_kv(workloads, oracle)
