"""`npu-matrix report RUN...`."""

import argparse
import json
import re
from dataclasses import asdict
from pathlib import Path

from harness.errors import HarnessError, counted
from harness.results.history import MOST_RUNS, History, load_history, save_history
from harness.results.merged import Merged, RunFolder, load_shards
from harness.results.report import PAGE, SUMMARY, write_report
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or a folder of runs")
    add("--out", type=Path, default=Path("report"), metavar="DIR", help="default: ./report")
    add(
        "--previous", type=Path, action="append", default=[], metavar="RUN", help="an earlier run; repeatable"
    )
    add("--history", type=Path, metavar="DIR", help="earlier runs, one in each folder of DIR")
    add("--save-history", action="store_true", help=f"add this run to --history, which keeps {MOST_RUNS}")
    add(
        "--plan",
        type=Path,
        metavar="DIR",
        help="what `shards` wrote: exit 1 unless all of it ran and is green",
    )
    add("--summary", type=Path, metavar="FILE", help="append the Markdown to this file too")
    add("--link", type=_url, metavar="URL", help="where the Markdown's reader finds the page")
    add("--json", action="store_true", help="print one JSON object")


def _url(text: str) -> str:
    if not re.fullmatch(r"https?://[!-;=?-\[\]-~]+", text):  # so that it cannot end a Markdown link
        raise argparse.ArgumentTypeError("give an http or https address, with no space, <, > or backslash")
    return text


def run(arguments: argparse.Namespace) -> int:
    _check_history(arguments)
    merged = Merged(_shards(arguments))
    earlier, notices = load_history(arguments.history, merged) if arguments.history else ([], [])
    for path in arguments.previous:
        if shards := load_shards(path):
            earlier.append(Merged(shards))
    history = History(earlier, merged)
    page, summary = arguments.out / PAGE, arguments.out / SUMMARY
    try:
        write_report(history, arguments.out, notices, arguments.link or "")
        if arguments.summary:
            with arguments.summary.open("ab") as file:
                file.write(summary.read_bytes())
        if arguments.save_history:
            save_history(arguments.history, merged)
    except OSError as error:
        raise HarnessError(f"cannot write {error.filename}: {error.strerror}.") from None
    verdict = merged.verdict
    if arguments.json:
        written = {"page": str(page), "summary": str(summary), "earlier_runs": len(history.earlier)}
        print(json.dumps({**asdict(verdict), "whole": verdict.whole, **written}, indent=2))
    else:
        compared = f", with {counted(len(history.earlier), 'earlier run')}" if arguments.history else ""
        print(printable(f"{verdict.line} Wrote {page} and {summary}{compared}."))
    return int(bool(arguments.plan) and not verdict.green)


def _check_history(arguments: argparse.Namespace) -> None:
    if arguments.save_history and not arguments.history:
        raise HarnessError("--save-history needs --history DIR.")
    for folder in arguments.runs:
        if arguments.history and arguments.history.resolve().is_relative_to(folder.resolve()):
            raise HarnessError(
                f"--history {arguments.history} is within {folder}, so its runs would count as this one. "
                "Name only this run, or keep the history elsewhere."
            )


def _shards(arguments: argparse.Namespace) -> list[RunFolder]:
    shards = load_shards(*arguments.runs)
    if not arguments.plan:
        return shards
    from harness.ci.jobs import audit  # brings in the planner, which a plain report does without

    folders = {shard.name: shard.folder for shard in shards}
    audited = audit(arguments.plan, [(shard.name, shard.run) for shard in shards])
    return [RunFolder(name, run, folders.get(name)) for name, run in audited]
