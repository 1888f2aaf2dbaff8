"""`npu-matrix triage LOG`."""

import argparse
import json
from pathlib import Path

from harness.diagnose.triage import triage
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", type=Path, metavar="LOG", help="an engine's log: a file, a .gz, a pipe, or - for stdin"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    log = arguments.log
    if log == Path("-"):
        log = Path("/dev/stdin")
    cause = triage(log)
    if arguments.json:
        text = json.dumps({"class": cause.kind, **cause.model_dump(exclude={"kind"})}, indent=1)
        print(text.replace("##", r"#\u0023"))  # the same JSON, with nothing that a CI runner obeys
        return 0
    print(printable(f"{cause.title} ({cause.kind})"))
    if cause.line:
        print(printable(f"{arguments.log}:{cause.line}: {cause.text}"))
    print(cause.remedy)
    return 0
