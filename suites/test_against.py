"""With --against, our build answers like the other one, and is no slower. test_accuracy pairs the tasks."""

import pytest

from harness.api import BuildComparison


@pytest.mark.check(order=22, needs={"against", "logprobs"})
def test_logprobs_against(against: BuildComparison) -> None:
    against.check_logprobs()


@pytest.mark.check(order=72, needs={"against", "metrics"})
def test_counters_against(against: BuildComparison) -> None:
    against.check_counters()


@pytest.mark.check(order=76, needs={"against", "timing"})
def test_speed_against(against: BuildComparison) -> None:
    against.check_speed()
