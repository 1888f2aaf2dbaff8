"""A case with `benchmarks:` is no slower than its baselines."""

import pytest

from harness.api import SpeedEvaluator

pytestmark = pytest.mark.check(when=lambda case: case.expect == "pass" and bool(case.benchmarks))


@pytest.mark.check(order=72, needs={"speed_baselines", "metrics"})
def test_counters(speed: SpeedEvaluator) -> None:
    speed.check_counters()
    _skip_without_baseline(speed)


@pytest.mark.check(order=76, needs={"speed_baselines", "timing", "streaming"})
def test_benchmarks(speed: SpeedEvaluator) -> None:
    speed.check_benchmarks()
    _skip_without_baseline(speed)


def _skip_without_baseline(speed: SpeedEvaluator) -> None:
    if speed.awaits_baseline:
        pytest.skip(f"measured, with no baseline on this chip yet. Record one:\n{speed.config.how_to_record}")
