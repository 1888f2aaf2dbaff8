"""Baselines: each item's score from a healthy run, in a file that a reviewer can read and diff."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, FiniteFloat, PlainSerializer, PositiveInt, model_validator

from harness.accuracy.gate import FEWEST_LOSSES, Gate
from harness.documents import Document, Schema, read_document, yaml_text
from harness.errors import HarnessError, InputError
from harness.files import SHIPPED, write_atomically
from harness.folders import own_folders
from harness.matrix.case import Case
from harness.matrix.tasks import Options, Task

FORMAT = 1
PACKAGED = SHIPPED / "fixtures" / "baselines"

_MAX_BYTES = 100_000_000  # a large group of tasks passes the limit on what people write
_ITEMS_IN_A_ROW = 50
_ABSENT = "-"  # an item of a group that does not have this metric
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?(e-[0-9]+)?")

# `vllm serve` options with which the engine rightly computes something else than the checkpoint says.
_OUTPUT_OPTIONS = ("hf-overrides", "quantization", "rope-scaling", "rope-theta", "kv-cache-dtype")


def output_affecting_options(case: Case) -> dict[str, Any]:
    """Return the case's options that change the answers. Baselines and references are keyed by them."""
    options = {name: case.serve.get(name) for name in _OUTPUT_OPTIONS}
    options["quantization"] = options["quantization"] or case.model.quantization
    options["dummy weights"] = case.serve.get("load-format") == "dummy"
    return {name: value for name, value in options.items() if value and value != "auto"}


def _read_items(written: Any) -> Any:
    if not isinstance(written, str):
        return written
    items: list[float | None] = []
    for word in written.split():
        if word == _ABSENT:
            items.append(None)
        elif _NUMBER.fullmatch(word) and float(word) <= 1:
            items.append(float(word))
        else:
            raise ValueError(f"'{word}' is not a score from 0 to 1.")
    return items


def _write_items(items: list[float | None]) -> str:
    words = [_ABSENT if item is None else f"{item:g}" for item in items]
    rows = []
    for start in range(0, len(words), _ITEMS_IN_A_ROW):
        rows.append(" ".join(words[start : start + _ITEMS_IN_A_ROW]) + "\n")
    return "".join(rows)


_Items = Annotated[list[float | None], BeforeValidator(_read_items), PlainSerializer(_write_items)]


class Metric(Schema):
    """One metric's score, and each item's part in it."""

    score: FiniteFloat
    higher_is_better: bool = True
    # Only for a group whose tasks count equally, whatever their size: how many items each task has.
    task_sizes: list[PositiveInt] | None = None
    # In the task's own order. None for a metric that is no mean of scores from 0 to 1.
    items: _Items | None = None

    @classmethod
    def from_items(cls, items: Sequence[float | None], task_sizes: list[int] | None) -> "Metric":
        score = float(f"{mean_of_items(items, task_sizes):.6g}")
        return cls(score=score, items=list(items), task_sizes=task_sizes)

    @property
    def scored(self) -> dict[int, float]:
        """Return the score of each item that has one, by index."""
        return {index: item for index, item in enumerate(self.items or []) if item is not None}

    @property
    def weights(self) -> dict[int, float]:
        return _weights(self.items or [], self.task_sizes)

    def gate(self, drop: float, repeats: int = 1) -> Gate:
        """Return a new gate with these items as its baseline."""
        return Gate(self.scored, drop, self.weights, repeats)

    def can_fall(self, drop: float) -> bool:
        """Return whether any run could fail against this."""
        if self.items is None:
            return self.score != 0 or not self.higher_is_better
        if sum(item > 0 for item in self.scored.values()) < FEWEST_LOSSES:
            return False
        return not self.gate(drop).run([0.0] * len(self.items)).passed

    @model_validator(mode="after")
    def _check_score(self) -> "Metric":
        if self.items is None:
            return self
        if self.task_sizes and sum(self.task_sizes) != len(self.items):
            raise ValueError("task_sizes does not add up to the number of items. Record it again.")
        if not self.scored or abs(mean_of_items(self.items, self.task_sizes) - self.score) > 1e-4:
            raise ValueError(f"the score {self.score} is not the mean of its items. Record it again.")
        return self


def mean_of_items(items: Sequence[float | None], task_sizes: list[int] | None) -> float:
    """Return the mean of the items, or with `task_sizes` the mean of the tasks' means."""
    weights = _weights(items, task_sizes)
    total = sum(item * weights[index] for index, item in enumerate(items) if item is not None)
    return total / sum(weights.values())


def _weights(items: Sequence[float | None], task_sizes: list[int] | None) -> dict[int, float]:
    """Return the weight of each item that has a score. The largest is 1."""
    weights, start = {}, 0
    for size in task_sizes or [len(items)]:
        scored = [index for index in range(start, start + size) if items[index] is not None]
        for index in scored:
            weights[index] = 1 / len(scored)
        start += size
    largest = max(weights.values(), default=1)
    return {index: weight / largest for index, weight in weights.items()}


class Key(Schema):
    """What may change the answers. The layout and the graph mode must not, so they are no part of it."""

    model: str
    task: str
    settings: Options = {}  # of the task
    options: Options = {}  # of the server
    precision: str
    chip: str

    @classmethod
    def of(cls, case: Case, task: Task, chip: str) -> "Key":
        options = output_affecting_options(case)
        precision = case.dtype
        if quantization := options.pop("quantization", None):
            precision = f"{case.model.quantization or quantization}_{precision}"
        if cache := options.pop("kv-cache-dtype", None):
            precision = f"{precision}_kv_{cache}"
        return cls(
            model=case.model_name,
            task=task.name,
            settings=task.settings,
            options=options,
            precision=precision,
            chip=chip,
        )

    @property
    def path(self) -> Path:
        """Return the file's path within a folder of baselines."""
        parts = [self.task]
        for values in (self.settings, self.options):
            if values:
                parts.append(hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8])
        name = "-".join([*parts, self.precision, self.chip])
        return Path(file_name(self.model), f"{file_name(name)}.yaml")


def file_name(text: str) -> str:
    """Return the text with only such characters as are safe in a file's name."""
    return re.sub(r"^\.|[^\w.-]", "_", text)


class Baseline(Schema):
    """The contents of a baseline's file."""

    format: int
    key: Key
    recorded: dict[str, str] = Field({}, description="When, with which case and on which versions.")
    prompts: str = Field(description="The fingerprint of the prompts, targets, filters and metrics.")
    tokenizer: str = Field(description="The fingerprint of the tokenizer and any chat template.")
    add_bos_token: bool = Field(False, description="Whether the tokenizer added its BOS token to prompts.")
    metrics: dict[str, Metric] = Field(min_length=1)

    def save(self, file: Path) -> None:
        write_atomically(file, yaml_text(self.model_dump(exclude_defaults=True)))

    def require_can_fall(self, drop: float) -> None:
        """Raise HarnessError if no run could fail against any of the metrics."""
        if any(metric.can_fall(drop) for metric in self.metrics.values()):
            return
        scores = ", ".join(f"{name} {metric.score:.4f}" for name, metric in self.metrics.items())
        raise HarnessError(
            f"the baseline of {self.key.model} on {self.key.task} is too low to fall ({scores}). "
            f"It needs at least {FEWEST_LOSSES} right answers, and a score well above `drop` ({drop:g}). "
            "Use more items, an easier task or a smaller `drop`, and record it again."
        )


def read_baseline(file: Path) -> Baseline:
    """Return the baseline in a file, or raise InputError."""
    return read_versioned(file).parse(Baseline)


def read_versioned(file: Path) -> Document:
    """Return a baseline's file of any kind, or raise InputError if another release wrote its format."""
    document = read_document(file, _MAX_BYTES)
    if isinstance(document.data, dict):
        written = document.data.get("format")
        if written is not None and str(written) != str(FORMAT):
            cause = f"the baseline has format {written}, and this release reads format {FORMAT}."
            raise InputError(document.place("format"), cause, "format")
    return document


def find_baseline(name: Path, folder: Path) -> Path | None:
    """Return the file of this name in `folder`, or else the packaged one, or None. It may be of any kind."""
    for root in (folder, PACKAGED):
        if (root / name).exists():
            return root / name
    return None


def baselines_of_task(model: str, task_name: str, folder: Path) -> Iterator[Baseline]:
    """Yield the model's baselines for a task, with any settings and on any chip."""
    for root in (folder, PACKAGED):
        for file in sorted((root / file_name(model)).glob(f"{file_name(task_name)}-*.yaml")):
            baseline = read_baseline(file)
            if baseline.key.task == task_name:
                yield baseline


def require_folder(folder: Path) -> None:
    """Raise HarnessError if `--baselines` names no folder. The default one need not exist."""
    if not folder.is_dir() and folder.absolute() != own_folders().baselines.absolute():
        raise HarnessError(f"--baselines: there is no folder {folder}. Correct the path, or make the folder.")
