"""The API keeps its word: options have their effect, routes agree, and replies have the OpenAI format."""

from typing import Any

import pytest

from harness.api import (
    LogprobComparator,
    Workloads,
    check_grammar_kinds,
    check_options,
    check_replies,
    check_routes,
)

nightly = pytest.mark.check(needs="api_server", tiers=("nightly", "weekly"))


@nightly
@pytest.mark.check(order=58)
def test_options(workloads: Workloads, measured: dict[str, Any]) -> None:
    check_options(workloads, measured)


@nightly
@pytest.mark.check(order=58.2)
def test_routes(workloads: Workloads, measured: dict[str, Any]) -> None:
    check_routes(workloads, measured)


@nightly
@pytest.mark.check(order=58.4)
def test_replies(workloads: Workloads, measured: dict[str, Any]) -> None:
    check_replies(workloads, measured)


@nightly
@pytest.mark.check(order=58.6, needs="structured_output")
def test_grammar_kinds(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_grammar_kinds(workloads, oracle)
