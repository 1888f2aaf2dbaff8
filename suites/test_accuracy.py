import pytest

from harness.api import AccuracyEvaluator


@pytest.mark.check(when=lambda case: case.expect == "pass" and bool(case.model.tasks), order=60)
def test_accuracy(accuracy: AccuracyEvaluator) -> None:
    """Each of the model's tasks scores no worse than its baseline."""
    accuracy.check()
    if accuracy.awaits_baselines:
        pytest.skip(f"no task has a baseline on this chip yet. Record one:\n{accuracy.config.how_to_record}")
