"""`npu-matrix offer RUNS`: `baseline accept` for all the shards of a CI run."""

import argparse
from pathlib import Path

from harness.planning.options import declare
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, metavar="RUNS", help="a folder of runs made with --record")
    declare(parser.add_argument, "--baselines")


def run(arguments: argparse.Namespace) -> int:
    from harness.ci.recordings import offer_baselines  # slow, and `--help` does without it

    for line in offer_baselines(arguments.runs, arguments.baselines):
        print(printable(line))
    return 0
