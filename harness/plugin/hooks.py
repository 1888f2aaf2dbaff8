"""The points at which the plugin's modules, and a user's conftest.py, join a run."""

from collections.abc import Set

import pytest

from harness.cards.leases import Lease
from harness.engines.engine import Engine
from harness.matrix.case import Case
from harness.plugin.state import RunState
from harness.results.record import Run
from harness.services.starter import Starter


def pytest_matrix_prepare(state: RunState, case: Case, fixtures: Set[str]) -> None:
    """In the controller, for each selected case, before any card is leased.

    ``fixtures`` are those that its selected checks use. A HarnessError fails this case alone.
    """


@pytest.hookspec(firstresult=True)
def pytest_matrix_starter(config: pytest.Config, engine: Engine) -> Starter | None:
    """What starts servers, if not on this host alone."""


def pytest_matrix_before_launch(state: RunState, case: Case, lease: Lease, fixtures: Set[str]) -> None:
    """In the process that runs the case, with its cards held, before its server starts."""


def pytest_matrix_finish(state: RunState, run: Run) -> None:
    """In the controller, before the record is saved for the last time."""
