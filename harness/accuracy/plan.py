"""Selects each case's tasks and baselines. Runs before cards are leased."""

from dataclasses import dataclass
from pathlib import Path

from harness.accuracy.baselines import Baseline, Key, baselines_of_task, find_baseline, read_baseline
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
    versions: dict[str, str]  # for a recorded baseline
    against_build: bool = False  # the other build's answers take the place of baselines


@dataclass(frozen=True)
class TaskPlan:
    """A loaded task, and the baseline that the evaluator compares it with."""

    task: Task
    key: Key
    lm_eval: LmEvalProxy
    info: TaskInfo
    # None while recording or comparing builds, or if only a published score is known.
    baseline: Baseline | None
    baseline_file: Path | None

    @property
    def add_bos_token(self) -> bool:
        """Return the task's choice, or else the baseline's, so that both runs send the same tokens."""
        if self.task.add_bos_token is not None:
            return self.task.add_bos_token
        return self.baseline is None or self.baseline.add_bos_token


def select_tasks(case: Case, config: AccuracyConfig) -> tuple[list[Task], list[Task]]:
    """Return the tasks that can be recorded or judged, and the optional ones that have no baseline yet."""
    runnable, skipped = [], []
    for index, task in enumerate(case.model.tasks):
        key = Key.of(case, task, config.chip)
        needs_no_baseline = config.recording or config.against_build or task.published
        if needs_no_baseline or find_baseline(key.path, config.baselines):
            runnable.append(_with_absolute_folders(task, case.values["model"].layer_with("tasks"), index))
            continue
        other = _key_with_other_settings(case, key, config)
        if not task.required and not other:
            skipped.append(task)
            continue
        hint = ""
        if other:
            hint = (
                f" The task's settings are {key.settings or 'the defaults'}, "
                f"and {other.path} was recorded with {other.settings or 'the defaults'}."
            )
        elif key.options:
            hint = f" These options change the answers, so they need their own: {', '.join(key.options)}."
        raise HarnessError(
            f"{key.model} has no baseline for {key.task} in {key.precision} on {key.chip}: "
            f"there is no {config.baselines / key.path}.{hint} Record one:\n{config.how_to_record}"
        )
    return runnable, skipped


def plan_task(case: Case, task: Task, config: AccuracyConfig) -> TaskPlan:
    """Load a task and its baseline, and return both if they can be compared."""
    key = Key.of(case, task, config.chip)
    lm_eval = LmEvalProxy(config.run_folder, task)
    info = lm_eval.info()
    if config.recording or config.against_build:
        return TaskPlan(task, key, lm_eval, info, None, None)
    if file := find_baseline(key.path, config.baselines):
        baseline = read_baseline(file)
        plan = TaskPlan(task, key, lm_eval, info, baseline, file)
        lengths = {len(metric.items) for metric in baseline.metrics.values() if metric.items}
        if baseline.prompts != info.fingerprint or lengths - {info.items}:
            raise stale_baseline_error(plan, "prompts, items or grading", config)
        baseline.require_can_fall(task.drop)
        return plan
    if task.published and task.published.items not in (None, info.items):
        raise HarnessError(
            f"{task.name} has {info.items:,} items here, but its published score is of "
            f"{task.published.items:,}, so they cannot be compared. "
            f"Record a baseline:\n{config.how_to_record}"
        )
    return TaskPlan(task, key, lm_eval, info, None, None)


def stale_baseline_error(plan: TaskPlan, changed: str, config: AccuracyConfig) -> HarnessError:
    return HarnessError(
        f"the {changed} of {plan.task.name} changed since {plan.baseline_file} was recorded, "
        f"so the scores cannot be compared. If that was meant, record it again:\n{config.how_to_record}"
    )


def _key_with_other_settings(case: Case, key: Key, config: AccuracyConfig) -> Key | None:
    """Return the key of a baseline that this task had before its settings were edited, if there is one."""
    in_use = [task.settings for task in case.model.tasks if task.name == key.task]
    for baseline in baselines_of_task(key.model, key.task, config.baselines):
        otherwise_equal = baseline.key.model_copy(update={"settings": key.settings}).path == key.path
        if otherwise_equal and baseline.key.settings not in in_use:
            return baseline.key
    return None


def _with_absolute_folders(task: Task, layer: Layer, index: int) -> Task:
    """Return the task with its folders resolved against the file that names them."""
    folders = {}
    for name, written in (("include_path", task.include_path), ("dataset_path", task.dataset_path)):
        if written is None:
            continue
        folder = layer.document.path.absolute().parent / Path(written).expanduser()
        if folder.is_dir():
            folders[name] = str(folder.resolve())
        elif name == "include_path" or written.startswith((".", "/", "~")):  # else a hub id
            raise InputError(layer.place("tasks", index, name), f"there is no folder {folder}.", name)
    return task.model_copy(update=folders)
