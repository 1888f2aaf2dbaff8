"""Finds tasks with too few items to see the drop that they send for."""

from pathlib import Path

from harness.accuracy.baselines import baselines_on_any_chip
from harness.accuracy.gate import smallest_drop
from harness.lint.finding import Finding
from harness.matrix.case import Matrix
from harness.matrix.tasks import Task

TYPICAL_FLIPS = 0.04  # a little above the 3.2% reported for GSM8K in vllm-project/vllm#54706


def findings(matrix: Matrix, baselines: Path) -> list[Finding]:
    """A task whose size no file states is passed over: lint loads no data."""
    found = []
    for value in matrix.axes["model"]:
        for index, task in enumerate(value.parsed.tasks):
            if (items := _known_size(str(value.label), task, baselines)) and (
                text := _too_small(task, items)
            ):
                found.append(Finding(value.layer_with("tasks").place("tasks", index), task.name, text))
    return found


def _too_small(task: Task, items: int) -> str | None:
    seen = smallest_drop(items, TYPICAL_FLIPS)
    if seen is not None and seen <= task.drop:
        return None
    remedy = f", or set `drop: {seen:g}`, the least that it can see" if seen else ""
    return f"{task.name} has {items:,} items, too few to see a drop of {task.drop:g}. Use more{remedy}."


def _known_size(model: str, task: Task, baselines: Path) -> int | None:
    for baseline in baselines_on_any_chip(model, task, baselines):
        sizes = [len(metric.scored) for metric in baseline.metrics.values() if metric.items]
        return min(sizes, default=None)
    return (task.published.items if task.published else None) or task.limit
