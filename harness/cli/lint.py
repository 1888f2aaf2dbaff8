"""`npu-matrix lint`: mistakes and dead settings in the files that a run reads."""

import argparse
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness.engines.engine import versions_text
from harness.errors import Finding, InputError, counted
from harness.lint.files import LintReport, lint_project
from harness.lint.fix import fix_settings
from harness.matrix.case import Matrix
from harness.matrix.loading import matrix_files, read_matrix
from harness.planning.options import ENGINE_OPTIONS, declare, engine_options
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="matrix files or folders")
    declare(parser.add_argument, "--matrix", *ENGINE_OPTIONS, "--baselines")
    parser.add_argument("--fix", action="store_true", help="remove or move dead settings, in the files")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    files = matrix_files([*arguments.paths, *(arguments.matrix or [])])
    options = engine_options(arguments, planning_only=True)
    fixed = fix_settings(_readable(files), options) if arguments.fix else []
    report = lint_project(files, options, arguments.baselines)
    if arguments.json:
        lists = {"findings": [*map(_as_json, report.findings)], "fixed": [*map(_as_json, fixed)]}
        print(json.dumps({"engines": report.engines, **lists, "notes": report.notes}, indent=2))
    else:
        print(printable("\n".join(_lines(report, fixed))))
    return 1 if report.findings else 0


def _readable(files: list[Path]) -> list[Matrix]:
    matrices = []
    for file in files:
        with suppress(InputError):  # which `lint_project` then reports
            matrices.append(read_matrix(file))
    return matrices


def _as_json(finding: Finding) -> dict[str, str | int]:
    file, line = finding.place
    return {"file": str(file), "line": line, "key": finding.key, "message": finding.message}


def _lines(report: LintReport, fixed: list[Finding]) -> Iterator[str]:
    for name, facts in report.engines.items():
        versions = versions_text(facts)
        yield f"{name}: {versions}"
    yield from report.notes
    for finding in fixed + report.findings:
        yield f"{finding.place}: {finding.message}"
    if fixed:
        yield f"Fixed {counted(len(fixed), 'setting')}. The line numbers are from before the change."
    yield f"{counted(len(report.findings), 'finding')} in {counted(len(report.files), 'file')}."
