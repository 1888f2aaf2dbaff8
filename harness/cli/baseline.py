"""`npu-matrix baseline accept RUN`: turns what a `--record` run measured into baselines."""

import argparse
from pathlib import Path

from harness.planning.options import declare
from harness.results.accept import propose
from harness.results.record import load_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["accept"], help="write the baselines, showing old against new")
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of a run made with --record")
    parser.add_argument(
        "--allow-lower",
        action="store_true",
        help="accept lower scores and speeds, and references that differ",
    )
    declare(parser.add_argument, "--baselines")


def run(arguments: argparse.Namespace) -> int:
    record = load_run(arguments.run)
    folder = arguments.run if arguments.run.is_dir() else arguments.run.parent
    proposal = propose(record, folder, arguments.baselines)
    for line in proposal.lines:
        print(line)
    for path in proposal.write(allow_lower=arguments.allow_lower):
        print(f"wrote {path}")
    return 0
