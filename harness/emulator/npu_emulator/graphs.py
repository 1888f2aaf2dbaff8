"""ACL graphs. A replay runs no model code: only the recorded kernels, on the recorded addresses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from npu_emulator.stream import state


class TaskGroup:
    """Kernels in a graph whose arguments the host may rewrite before each replay."""

    def __init__(self) -> None:
        self.steps: list[Any] = []

    def __call__(self) -> None:
        for step in self.steps:
            step()


class ExternalEvent:
    """A replay waits here until the host has rewritten the task group that follows."""

    is_set = False

    def wait(self, stream: object = None) -> None:
        _captured_steps().append(self)

    def reset(self, stream: object = None) -> None:
        """Do nothing: the replay resets the event as it passes."""

    def record(self, stream: object = None) -> None:
        self.is_set = True
        _continue_replay()


class NPUGraph:
    def __init__(self) -> None:
        self._steps: list[Any] = []

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        state.capturing = self._steps

    def capture_end(self) -> None:
        state.capturing = None

    def replay(self) -> None:
        state.replaying.extend(self._steps)
        _continue_replay()

    def reset(self) -> None:
        self._steps = []


@contextmanager
def graph(target: NPUGraph, pool: object = None, stream: object = None, **options: Any) -> Iterator[None]:
    target.capture_begin(pool)
    try:
        yield
    finally:
        target.capture_end()


def is_current_stream_capturing() -> bool:
    return state.capturing is not None


_open_groups: list[tuple[TaskGroup, list[Any]]] = []  # each with the steps of its graph


def graph_task_group_begin(stream: object) -> None:
    group = TaskGroup()
    _open_groups.append((group, _captured_steps()))
    state.capturing = group.steps


def graph_task_group_end(stream: object) -> TaskGroup:
    group, state.capturing = _open_groups.pop()
    _captured_steps().append(group)
    return group


def graph_task_update_begin(stream: object, group: TaskGroup) -> None:
    group.steps = []
    state.updating = group.steps


def graph_task_update_end(stream: object) -> None:
    state.updating = None


def _captured_steps() -> list[Any]:
    if state.capturing is None:
        raise RuntimeError("No graph is being captured.")
    return state.capturing


def _continue_replay() -> None:
    with torch.inference_mode():
        while state.replaying:
            step = state.replaying[0]
            if not isinstance(step, ExternalEvent):
                step()
            elif step.is_set:
                step.is_set = False
            else:
                return
            state.replaying.popleft()
