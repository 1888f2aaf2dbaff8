"""Reads every file that a run reads, and returns what is wrong in each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from harness.accuracy import lint as accuracy
from harness.accuracy.baselines import read_baseline
from harness.ci import pools
from harness.documents import read_nodes, yaml_files
from harness.engines.detect import open_engine
from harness.engines.engine import Engine
from harness.errors import Finding, HarnessError, InputError, Place
from harness.folders import own_folders
from harness.matrix.case import TIERS, Case, Layer, Matrix, Value
from harness.matrix.loading import read_matrix
from harness.planning.planner import Planner
from harness.platforms.platform import Options
from harness.references import recorded
from harness.results import waivers


@dataclass
class LintReport:
    """What `npu-matrix lint` shows."""

    engines: dict[str, dict[str, str]] = field(default_factory=dict)  # the versions, by backend
    files: set[Path] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what could not be checked

    @contextmanager
    def catch_finding(self) -> Iterator[None]:
        """Record a mistake raised in this block as a finding, and go on, so that it hides no other."""
        try:
            yield
        except InputError as error:
            self.findings.append(Finding(error.place, error.key, error.cause))


def lint_project(matrix_files: Sequence[Path], options: Options, baselines: Path) -> LintReport:
    """Return the findings in these matrices, their catalogs and tasks, and this folder's other files."""
    report = LintReport(files=set(matrix_files))
    matrices = []
    for file in matrix_files:
        with report.catch_finding():
            matrices.append(read_matrix(file))
    for engine in open_engines(matrices, options):
        name = engine.platform.name
        report.engines[name] = engine.describe()
        _lint_matrices(report, [m for m in matrices if m.backend == name], engine, options.soc, baselines)
    _lint_waivers(report, matrices, all_read=len(matrices) == len(matrix_files))
    _lint_baselines(report, baselines)
    if (pools_file := own_folders().pools).exists():
        report.files.add(pools_file)
        with report.catch_finding():
            pools.read_pools(pools_file)
    # A model's entry in the catalog is shared by every matrix that names it.
    report.findings = sorted(set(report.findings), key=lambda found: (found.place, found.key, found.message))
    return report


def open_engines(matrices: Sequence[Matrix], options: Options) -> Iterator[Engine]:
    """Yield the engine of each backend that the matrices name and the options allow."""
    for name in sorted({matrix.backend for matrix in matrices}):
        if options.backend in (None, name):
            yield open_engine(replace(options, backend=name))


def findings_by_case(engine: Engine, cases: Sequence[Case]) -> dict[str, list[Finding]]:
    """Return the dead settings that each case would be launched with, by case ID. A run calls this."""
    layers = dict.fromkeys(layer for case in cases for layer in case.layers)
    by_layer = engine.lint(list(layers))
    by_case: dict[str, list[Finding]] = {}
    for case in cases:
        servers = list(case.roles.values()) or [case]
        for layer in case.layers:
            for finding in by_layer.get(layer, []):
                if any(layer in each.layers and _is_launched(finding, each) for each in servers):
                    by_case.setdefault(case.id, []).append(finding)
    return by_case


def _is_launched(finding: Finding, case: Case) -> bool:
    """Return whether the case still has the setting. A higher layer may have removed it with a null."""
    if finding.key in {**case.env, **case.serve, **case.additional_config}:
        return True
    value: object = case.additional_config
    for key in finding.key.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value is not None


def _lint_matrices(
    report: LintReport, matrices: list[Matrix], engine: Engine, soc: str | None, baselines: Path
) -> None:
    layers = [layer for matrix in matrices for layer in layers_that_apply(matrix, engine, soc)]
    for findings in engine.lint(layers).values():
        report.findings += findings
    if engine.platform.name == "cpu" and not engine.python.exists():  # only Ascend has snapshots
        report.notes.append(
            "The CPU engine is not installed, so the CPU matrices' settings were not checked."
        )
    for matrix in matrices:
        with report.catch_finding():
            report.findings += accuracy.findings(matrix, baselines)
        for model in matrix.axes["model"]:
            _lint_task_folders(report, model)
    _lint_plans(report, matrices, engine)


def _lint_plans(report: LintReport, matrices: list[Matrix], engine: Engine) -> None:
    """Plan every tier, which finds impossible includes, covers that are too large, and shared IDs."""
    try:
        planner = Planner(matrices, engine, None)
        for tier in TIERS:
            planner.plan(tier)
    except InputError as error:
        report.findings.append(Finding(error.place, error.key, error.cause))
        others = [matrix for matrix in matrices if matrix.path != error.place.file]
        if len(others) < len(matrices):
            _lint_plans(report, others, engine)


def layers_that_apply(matrix: Matrix, engine: Engine, soc: str | None) -> list[Layer]:
    """Return the layers for this release, and for the chip if one is named. What is dead is dead on all."""

    def applies(layer: Layer) -> bool:
        return not layer.settings.rules_out(engine.release, soc)

    if not applies(matrix.layer):
        return []
    layers = [matrix.layer]
    for values in matrix.axes.values():
        for value in values:
            if all(map(applies, value.layers)):
                layers += value.layers
    return [each for layer in layers for each in layer.with_roles]


def _lint_task_folders(report: LintReport, model: Value) -> None:
    """Check that a model's tasks name folders that exist, and that their task files are YAML."""
    for index, task in enumerate(model.parsed.tasks):
        layer = model.layer_with("tasks")
        written = {"include_path": task.include_path}
        if task.dataset_path and task.dataset_path.startswith((".", "/", "~")):  # else it may be a hub id
            written["dataset_path"] = task.dataset_path
        for key, path in written.items():
            if path is None:
                continue
            folder = layer.document.path.parent / Path(path).expanduser()
            if not folder.is_dir():
                place = layer.place("tasks", index, key)
                report.findings.append(Finding(place, key, f"there is no folder {folder}."))
            elif key == "include_path":
                _lint_task_files(report, folder.resolve())


def _lint_task_files(report: LintReport, folder: Path) -> None:
    for file in set(yaml_files(folder)) - report.files:
        report.files.add(file)
        with report.catch_finding():
            read_nodes(file)  # the keys and tags are lm-eval's, and reading them runs the task's code


def _lint_waivers(report: LintReport, matrices: list[Matrix], *, all_read: bool) -> None:
    from harness.selection import known_check_names  # it imports requests, which `plan` can do without

    if (file := own_folders().waivers).exists():
        report.files.add(file)
    with report.catch_finding():
        waivers.read_waivers()
        if all_read:  # or a waiver for the matrix that could not be read would seem to match nothing
            report.findings += waivers.waiver_findings(matrices, known_check_names())


def _lint_baselines(report: LintReport, folder: Path) -> None:
    from harness.speed.baselines import Kind, read_speed_baseline  # it imports requests too

    for file in yaml_files(folder):
        report.files.add(file)
        with report.catch_finding():
            is_of_speed = file.parent.name in get_args(Kind)
            baseline = read_speed_baseline(file) if is_of_speed else read_baseline(file)
            expected = folder / baseline.key.path
            if file != expected:
                cause = f"no run finds this baseline here. Move it to {expected}, which is what its key says."
                raise InputError(Place(file, 1), cause, "key")
    for file in recorded.files_in(folder):
        report.files.add(file)
        try:
            recorded.load(file)
        except HarnessError as error:
            report.findings.append(Finding(Place(file, 1), "", str(error)))
