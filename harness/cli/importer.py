"""`npu-matrix import`: converts vllm-ascend's case files into matrices."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from harness.importer.importing import Report, import_files
from harness.importer.schedule import Workflows
from harness.matrix.case import TIERS
from harness.matrix.settings import SOCS
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="case files, or folders of them")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the matrices go")
    parser.add_argument(
        "--workflows",
        type=Path,
        metavar="DIR",
        help="a checkout, or its folder with nightly_config.yaml (default: the checkout that holds PATH)",
    )
    parser.add_argument("--tier", type=str.lower, choices=TIERS, help="for all files, over the workflows")
    parser.add_argument("--soc", type=str.lower, choices=SOCS, help="for all files, over the workflows")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    workflows = Workflows(arguments.workflows, arguments.tier, arguments.soc)
    report = import_files(arguments.paths, arguments.out, workflows)
    print(json.dumps(asdict(report), indent=2, default=str) if arguments.json else printable(_text(report)))
    return int(not report.imported or any(refused.needs_fixing for refused in report.refused))


def _text(report: Report) -> str:
    lines = []
    for imported in report.imported:
        where = f"{' and '.join(imported.tiers)}, on {' and '.join(imported.socs) or 'any chip'}"
        lines.append(f"imported {imported.file} as {imported.matrix} ({where})")
        lines += [f"  case {case['id']}" for case in imported.cases]
        lines += [f"  not carried over: {note}" for note in imported.notes]
    for refused in report.refused:
        lines.append(f"refused {refused.file}{f' (case {refused.case})' if refused.case else ''}")
        lines.append(f"  {refused.reason}")
    cases = sum(len(imported.cases) for imported in report.imported)
    before = sum(imported.lines_before for imported in report.imported)
    after = report.catalog_lines + sum(imported.lines_after for imported in report.imported)
    summary = f"Imported: {cases} case(s) from {len(report.imported)} file(s), {before:,} lines to {after:,}."
    return "\n".join([*lines, "", f"{summary} Refused: {len(report.refused)}."])
