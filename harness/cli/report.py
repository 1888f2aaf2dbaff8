"""`npu-matrix report RUN...`."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from harness.errors import HarnessError
from harness.results.merged import Merged, load_runs
from harness.results.record import Run
from harness.results.report import PAGE, SUMMARY, write_report
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or a folder of runs")
    add("--out", type=Path, default=Path("report"), metavar="DIR", help="default: ./report")
    add("--previous", type=Path, metavar="RUN", help="earlier runs to show changes against")
    add(
        "--plan",
        type=Path,
        metavar="DIR",
        help="what `shards` wrote: exit 1 unless all of it ran and is green",
    )
    add("--summary", type=Path, metavar="FILE", help="append the Markdown to this file too")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    runs = _named(arguments.runs)
    if arguments.plan:
        from harness.ci.jobs import audit  # brings in the planner, which a plain report does without

        runs = audit(arguments.plan, runs)
    merged = Merged(runs)
    earlier = _named([arguments.previous]) if arguments.previous else []
    page, summary = arguments.out / PAGE, arguments.out / SUMMARY
    try:
        write_report(merged, Merged(earlier) if earlier else None, arguments.out)
        if arguments.summary:
            with arguments.summary.open("ab") as file:
                file.write(summary.read_bytes())
    except OSError as error:
        raise HarnessError(f"cannot write {error.filename}: {error.strerror}.") from None
    verdict = merged.verdict
    if arguments.json:
        paths = {"page": str(page), "summary": str(summary)}
        print(json.dumps({**asdict(verdict), "whole": verdict.whole, **paths}, indent=2))
    else:
        print(printable(f"{verdict.line} Wrote {page} and {summary}."))
    return int(bool(arguments.plan) and not verdict.green)


def _named(paths: list[Path]) -> list[tuple[str, Run]]:
    """Each run once, however often it was named, under its folder's name."""
    runs = {folder.resolve(): run for path in paths for folder, run in load_runs(path).items()}
    return [(folder.name, run) for folder, run in runs.items()]
