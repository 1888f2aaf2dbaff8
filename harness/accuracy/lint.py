"""Finds tasks with too few items to see their `drop`."""

from pathlib import Path

from harness.accuracy.baselines import baselines_of_task, require_folder
from harness.accuracy.gate import Power
from harness.errors import Finding
from harness.matrix.case import Matrix
from harness.matrix.tasks import Task

TYPICAL_FLIPS = 0.04  # a little above the 3.2% reported for GSM8K in vllm-project/vllm#54706


def findings(matrix: Matrix, baselines: Path) -> list[Finding]:
    """Return a finding for each task that is too small. Lint loads no data, so a file must state the size."""
    require_folder(baselines)
    found = []
    for value in matrix.axes["model"]:
        for index, task in enumerate(value.parsed.tasks):
            items = _known_size(str(value.label), task, baselines)
            if items and (message := _why_too_small(task, items)):
                found.append(Finding(value.layer_with("tasks").place("tasks", index), task.name, message))
    return found


def _why_too_small(task: Task, items: int) -> str | None:
    power = Power(items, TYPICAL_FLIPS / task.repeats, repeats=task.repeats)
    if power.sees(task.drop):
        return None
    message = f"{task.name} has {items:,} items, too few to see a drop of {task.drop:g}. Use more"
    if seen := power.smallest_drop():
        message += f", or set `drop: {seen:g}`, the least that it can see"
    return f"{message}."


def _known_size(model: str, task: Task, baselines: Path) -> int | None:
    for baseline in baselines_of_task(model, task.name, baselines):
        if baseline.key.settings == task.settings:
            sizes = [len(metric.scored) for metric in baseline.metrics.values() if metric.items]
            return min(sizes, default=None)
    if task.published and task.published.items:
        return task.published.items
    return task.limit
