"""`npu-matrix lint`: mistakes and dead settings in the files that a run reads."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from harness.errors import Finding, counted
from harness.lint.files import LintReport, lint_project
from harness.matrix.loading import matrix_files
from harness.planning.options import ENGINE_OPTIONS, declare, engine_options
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="matrix files or folders")
    declare(parser.add_argument, "--matrix", *ENGINE_OPTIONS, "--baselines")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    files = matrix_files([*arguments.paths, *(arguments.matrix or [])])
    report = lint_project(files, engine_options(arguments, planning_only=True), arguments.baselines)
    if arguments.json:
        findings = [_as_json(finding) for finding in report.findings]
        print(json.dumps({"engines": report.engines, "findings": findings, "notes": report.notes}, indent=2))
    else:
        print(printable("\n".join(_lines(report))))
    return 1 if report.findings else 0


def _as_json(finding: Finding) -> dict[str, str | int]:
    file, line = finding.place
    return {"file": str(file), "line": line, "key": finding.key, "message": finding.message}


def _lines(report: LintReport) -> Iterator[str]:
    for name, facts in report.engines.items():
        versions = ", ".join(f"{key} {value}" for key, value in facts.items())
        yield f"{name}: {versions}"
    yield from report.notes
    for finding in report.findings:
        yield f"{finding.place}: {finding.message}"
    yield f"{counted(len(report.findings), 'finding')} in {counted(len(report.files), 'file')}."
