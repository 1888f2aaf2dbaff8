"""A pytest plugin that notes each line through which a test saw a check fail, in the file FAILED_LINES."""

import inspect
import os
import traceback
from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    """Run only the tests that expect a failure, to save time."""
    items[:] = [item for item in items if "pytest.raises" in inspect.getsource(item.function)]


@pytest.fixture(autouse=True)
def _note_expected_failures(monkeypatch):
    leave = pytest.RaisesExc.__exit__

    def note_and_leave(self, kind, error, trace):
        if isinstance(error, AssertionError):
            with Path(os.environ["FAILED_LINES"]).open("a") as file:
                for frame in traceback.extract_tb(trace):
                    print(f"{frame.filename}:{frame.lineno}", file=file)
        return leave(self, kind, error, trace)

    monkeypatch.setattr(pytest.RaisesExc, "__exit__", note_and_leave)
