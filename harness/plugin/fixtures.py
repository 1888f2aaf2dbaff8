"""What a check can ask for, and the end of a case."""

from collections.abc import Generator
from typing import Any

import pytest

from harness.accuracy.score import Score
from harness.engines.engine import Engine
from harness.matrix.case import Case
from harness.planning.planner import Planner
from harness.plugin.slot import Slot
from harness.plugin.state import case_of, state
from harness.services.server import Server
from harness.terminal import Progress

MEASURED = pytest.StashKey[dict[str, Any]]()
NOT_JUDGED = pytest.StashKey[list[str]]()
SCORES = pytest.StashKey[list[Score]]()
_SLOT = pytest.StashKey[Slot]()


def slot_for(config: pytest.Config, case: Case) -> Slot:
    slot = config.stash.get(_SLOT, None)
    if slot is None or slot.case is not case:
        slot = config.stash[_SLOT] = Slot(state(config), case)
    return slot


@pytest.fixture
def server(request: pytest.FixtureRequest, case: Case) -> Server:
    """The case's running server, shared by all of its checks."""
    return slot_for(request.config, case).server()


@pytest.fixture
def engine(request: pytest.FixtureRequest) -> Engine:
    return state(request.config).engine


@pytest.fixture
def planner(request: pytest.FixtureRequest) -> Planner:
    return state(request.config).planner


@pytest.fixture
def progress(request: pytest.FixtureRequest, case: Case) -> Progress:
    """Shows the user a line while the check runs."""
    return slot_for(request.config, case).progress


@pytest.fixture
def measured(request: pytest.FixtureRequest) -> dict[str, Any]:
    """Figures to keep in the check's record."""
    return request.node.stash.setdefault(MEASURED, {})  # type: ignore[no-any-return]


@pytest.fixture
def not_judged(request: pytest.FixtureRequest) -> list[str]:
    """Collect what a check could not judge, in a few words each. The verdict names every entry."""
    return request.node.stash.setdefault(NOT_JUDGED, [])  # type: ignore[no-any-return]


@pytest.fixture
def scores(request: pytest.FixtureRequest) -> list[Score]:
    """Task scores to keep in the check's record."""
    return request.node.stash.setdefault(SCORES, [])  # type: ignore[no-any-return]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if not (case := case_of(item)):
        return
    # Anew for each attempt, since another plugin may rerun a check.
    item.stash[MEASURED], item.stash[NOT_JUDGED], item.stash[SCORES] = {}, [], []
    slot = slot_for(item.config, case)
    slot.begin(item.nodeid)
    # A case that could not be prepared fails with that cause, whichever fixture comes first.
    if case.id in state(item.config).problems:
        slot.server()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
    try:
        yield
    finally:
        if (case := case_of(item)) and case_of(nextitem) is not case:
            slot_for(item.config, case).close()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    if slot := session.config.stash.get(_SLOT, None):  # still open after Ctrl-C
        slot.close()
