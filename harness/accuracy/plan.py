"""Which tasks a case is set and what each is held against, settled before any card is leased."""

from dataclasses import dataclass
from pathlib import Path

from harness.accuracy.baselines import Baseline, Key, find_baseline, read_baseline
from harness.accuracy.lm_eval_proxy import LmEvalProxy, TaskInfo
from harness.errors import HarnessError, InputError
from harness.matrix.case import Case, Layer
from harness.matrix.tasks import Task


@dataclass(frozen=True)
class AccuracyConfig:
    """What the run's options mean for one case."""

    run_folder: Path
    baselines: Path
    chip: str
    recording: bool
    every_item: bool
    how_to_record: str
    versions: dict[str, str]


@dataclass(frozen=True)
class TaskPlan:
    task: Task
    key: Key
    lm_eval: LmEvalProxy
    info: TaskInfo
    baseline: Baseline | None  # None while recording, or if only a published score is known
    baseline_file: Path | None


def runnable_tasks(case: Case, config: AccuracyConfig) -> list[Task]:
    """Those that can be recorded or judged, with their folders made absolute. Needs no lm_eval."""
    due = []
    for index, task in enumerate(case.model.tasks):
        key = Key.of(case, task, config.chip)
        if config.recording or task.published or find_baseline(key, config.baselines):
            due.append(_with_folders(task, case.values["model"].layer_with("tasks"), index))
        elif task.required:
            raise HarnessError(
                f"{key.model} has no baseline for {key.task} in {key.precision} on {key.chip}: "
                f"there is no {config.baselines / key.path}. Record one:\n{config.how_to_record}"
            )
    return due


def plan_task(case: Case, task: Task, config: AccuracyConfig) -> TaskPlan:
    key = Key.of(case, task, config.chip)
    file = None if config.recording else find_baseline(key, config.baselines)
    baseline = read_baseline(file) if file else None
    lm_eval = LmEvalProxy(config.run_folder, task)
    info = lm_eval.info()
    plan = TaskPlan(task, key, lm_eval, info, baseline, file)
    if baseline:
        lengths = {len(metric.items) for metric in baseline.metrics.values() if metric.items}
        if baseline.prompts != info.fingerprint or lengths - {info.items}:
            raise stale(plan, "prompts, items or grading", config)
    elif task.published and task.published.items not in (None, info.items) and not config.recording:
        raise HarnessError(
            f"{task.name} has {info.items:,} items here, but its published score is of "
            f"{task.published.items:,}, so they cannot be compared. Record one:\n{config.how_to_record}"
        )
    return plan


def stale(plan: TaskPlan, changed: str, config: AccuracyConfig) -> HarnessError:
    return HarnessError(
        f"the {changed} of {plan.task.name} changed since {plan.baseline_file} was recorded, "
        f"so the scores cannot be compared. If that was meant, record it again:\n{config.how_to_record}"
    )


def _with_folders(task: Task, declaration: Layer, index: int) -> Task:
    """A folder is relative to the file that names it."""
    folders = {}
    for name, written in (("include_path", task.include_path), ("dataset_path", task.dataset_path)):
        if written is None:
            continue
        folder = declaration.document.path.absolute().parent / Path(written).expanduser()
        if folder.is_dir():
            folders[name] = str(folder.resolve())
        elif name == "include_path" or written.startswith((".", "/", "~")):  # else a hub id
            raise InputError(declaration.place("tasks", index, name), f"there is no folder {folder}.", name)
    return task.model_copy(update=folders)
