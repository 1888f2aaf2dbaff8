"""The server is what the case's ID says."""

import pytest

from harness.api import Workloads, check_label


@pytest.mark.check(order=10)
def test_label(workloads: Workloads) -> None:
    check_label(workloads)
