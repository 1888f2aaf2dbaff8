"""`npu-matrix offer RUNS`: `baseline accept` for all the shards of a CI run, with review left to git."""

import argparse
import tempfile
from pathlib import Path

from packaging.version import Version

from harness.errors import HarnessError
from harness.planning.options import declare
from harness.results.accept import propose
from harness.results.merged import grouped, load_runs, target_of
from harness.results.record import Run, case_folder
from harness.results.verdict import require_fit_for_baseline
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, metavar="RUNS", help="a folder of runs made with --record")
    declare(parser.add_argument, "--baselines")


def run(arguments: argparse.Namespace) -> int:
    runs = load_runs(arguments.runs)
    if not runs:
        raise HarnessError(f"{arguments.runs} holds no run.")
    for record in runs.values():
        require_fit_for_baseline(record)
    # Two releases on one chip share their baselines. The newer is written last, and so is kept.
    folders = sorted(runs, key=lambda folder: Version(runs[folder].release or "0"))
    for target, shards in grouped(folders, lambda folder: target_of(runs[folder])).items():
        print(f"{target}:")
        _write_baselines({folder: runs[folder] for folder in shards}, arguments.baselines)
    return 0


def _write_baselines(runs: dict[Path, Run], baselines: Path) -> None:
    """Accept the shards as one run, so that cases that share a baseline must agree across shards too."""
    whole = next(iter(runs.values())).model_copy(update={"cases": []})
    with tempfile.TemporaryDirectory() as name:
        for folder, record in runs.items():
            for case in record.cases:
                link = case_folder(Path(name), case.id)
                if link.is_symlink():
                    raise HarnessError(f"two runs have {case.id}. Name the shards of one CI run.")
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(case_folder(folder, case.id).absolute())
                whole.cases.append(case)
        proposal = propose(whole, Path(name), baselines)
        for line in proposal.lines:
            print(printable(line))
        for change in proposal.needs_consent:
            print(printable(f"REVIEW: this would {change}."))
        proposal.write(allow_lower=True)
