"""Turns what the shards of a CI run recorded into baselines. Reviewing them is left to git."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from harness.errors import HarnessError
from harness.results.accept import propose
from harness.results.merged import grouped, load_runs, target_of
from harness.results.record import Run, case_folder
from harness.results.verdict import require_fit_for_baseline


def offer_baselines(folder_of_runs: Path, baselines: Path) -> Iterator[str]:
    """Write the baselines, also lower ones, and yield the lines that show old against new."""
    runs = load_runs(folder_of_runs)
    if not runs:
        raise HarnessError(f"{folder_of_runs} holds no run.")
    for record in runs.values():
        require_fit_for_baseline(record)
    # Two releases on one chip share their baselines. The newer is written last, and so is kept.
    folders = sorted(runs, key=lambda folder: Version(runs[folder].release or "0"))
    for target, shards in grouped(folders, lambda folder: target_of(runs[folder])).items():
        yield f"{target}:"
        yield from _write_baselines({folder: runs[folder] for folder in shards}, baselines)


def _write_baselines(runs: dict[Path, Run], baselines: Path) -> Iterator[str]:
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
        yield from proposal.lines
        for change in proposal.needs_consent:
            yield f"REVIEW: this would {change}."
        proposal.write(allow_lower=True)
