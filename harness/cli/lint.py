"""`npu-matrix lint`: schema errors and dead settings."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from harness.accuracy import lint as accuracy
from harness.backends.base import Backend
from harness.backends.detect import open_backend
from harness.errors import InputError, counted
from harness.lint.files import findings_in
from harness.lint.finding import Finding
from harness.matrix.case import Matrix
from harness.matrix.loading import matrix_files, read_matrix
from harness.planning.options import ENGINE_OPTIONS, backend_options, declare
from harness.planning.planner import Planner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="matrix files or folders")
    declare(parser.add_argument, "--matrix", *ENGINE_OPTIONS, "--baselines")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    files = matrix_files([*arguments.paths, *(arguments.matrix or [])])
    matrices, found = _read(files)
    options = backend_options(arguments, planning_only=True)
    engines = {}
    for name in sorted({matrix.backend for matrix in matrices}):
        if options.backend in (None, name):
            backend = open_backend(replace(options, backend=name))
            engines[name] = backend.describe()
            found += _lint(backend, [m for m in matrices if m.backend == name], arguments.baselines)
    # A model's entry in the catalog is shared by every matrix that names it.
    findings = sorted(set(found), key=lambda finding: (finding.place, finding.key))
    if arguments.json:
        print(json.dumps({"engines": engines, "findings": list(map(_as_json, findings))}, indent=2))
    else:
        _show(engines, findings, len(files))
    return 1 if findings else 0


def _read(files: list[Path]) -> tuple[list[Matrix], list[Finding]]:
    matrices, findings = [], []
    for file in files:
        try:
            matrices.append(read_matrix(file))
        except InputError as error:
            findings.append(_as_finding(error))
    return matrices, findings


def _lint(backend: Backend, matrices: list[Matrix], baselines: Path) -> list[Finding]:
    findings = findings_in(backend, matrices)
    try:
        # Planning finds the includes that could never work, and the IDs that name two cases.
        Planner(matrices, backend, None).plan("pr")
        findings += [finding for matrix in matrices for finding in accuracy.findings(matrix, baselines)]
    except InputError as error:
        findings.append(_as_finding(error))
    return findings


def _as_finding(error: InputError) -> Finding:
    return Finding(error.place, error.key, error.cause)


def _as_json(finding: Finding) -> dict[str, str | int]:
    file, line = finding.place
    return {"file": str(file), "line": line, "key": finding.key, "message": finding.message}


def _show(engines: dict[str, dict[str, str]], findings: list[Finding], files: int) -> None:
    for name, facts in engines.items():
        print(f"{name}: {', '.join(f'{key} {value}' for key, value in facts.items())}")
    for finding in findings:
        print(f"{finding.place}: {finding.message}")
    print(f"{counted(len(findings), 'finding')} in {counted(files, 'file')}.")
