"""The folder that the planning job hands to the others, and the audit of what comes back."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from harness.ci.shards import Shard
from harness.diagnose.triage import Cause
from harness.errors import HarnessError
from harness.files import write_atomically
from harness.planning.planner import Plan
from harness.platforms.platform import EMULATED
from harness.results.merged import target_of
from harness.results.record import CaseResult, Run, load_run
from harness.results.recorder import empty_record
from harness.results.verdict import case_verdict

_JOBS = "jobs.json"
_MOST_MINUTES = 5 * 24 * 60  # GitHub's limit on a self-hosted runner


def write_plan(
    shards: Sequence[Shard],
    tier: str,
    options: Sequence[str],
    deselected: Mapping[str, list[str]],
    folder: Path,
) -> None:
    """Write jobs.json for GitHub, and for each shard pytest's arguments and the record expected of it.

    `deselected` has the checks that the options leave out on purpose, by case ID.
    """
    left_out = {planner: planner.plan(tier).left_out for planner in {shard.planner for shard in shards}}
    for shard in shards:
        pool = shard.pool
        words = [f"--backend={pool.backend}", f"--tier={tier}", f"--cards={pool.cards}", *options]
        words += [f"--case={case.id}" for case in shard.cases]
        write_atomically(folder / f"{shard.name}.args", "".join(f"{word}\n" for word in words))
        expected = empty_record(shard.planner, Plan(shard.cases, left_out[shard.planner]), tier)
        for case in expected.cases:
            case.not_run = deselected.get(case.id, [])
        expected.save(folder / shard.name)
    write_atomically(folder / _JOBS, json.dumps([job(shard) for shard in shards]))


def job(shard: Shard) -> dict[str, str | int]:
    pool = shard.pool
    return {
        "name": shard.name,
        "pool": shard.pool_name,
        "label": pool.label,
        # A cluster's image is for its pods.
        "image": "" if pool.cluster else pool.image,
        "options": pool.options,
        "release": pool.release or "",
        "spanning_case": shard.cases[0].id if pool.cluster else "",
        # Only a backstop, as every wait in a run has its own deadline.
        "minutes": min(_MOST_MINUTES, 120 + 4 * math.ceil(shard.seconds / 60)),
    }


def audit(plan: Path, runs: Sequence[tuple[str, Run]]) -> list[tuple[str, Run]]:
    """Return the runs by shard name, with an error for each planned case that was not judged as planned."""
    try:
        names = [job["name"] for job in json.loads((plan / _JOBS).read_bytes())]
    except (OSError, ValueError):
        raise HarnessError(f"{plan} holds no plan. Name the folder that `npu-matrix shards` wrote.") from None
    reported: dict[str, Run] = {}
    for name, run in runs:
        if name not in names:
            raise HarnessError(f"{plan} has no shard {name}. A run's folder must have its shard's name.")
        if reported.setdefault(name, run) is not run:
            raise HarnessError(f"two runs are in folders named {name}. Give the gate one for each shard.")
    return [(name, _audited(load_run(plan / name), reported.get(name))) for name in names]


def _audited(planned: Run, run: Run | None) -> Run:
    missing = "A shard never reported"
    if run and (mismatch := _mismatch(run, planned)):
        missing, run = mismatch, None
    elif run:
        missing = "A shard ended before it ran the case"
    record = run or planned.model_copy(update={"ended": planned.started, "cases": []})
    cases = {case.id: case for case in record.cases if case.checks}
    for expected in planned.cases:
        if expected.id not in cases:
            lost = expected.model_copy(update={"reproduce": f"npu-matrix run --case {expected.id}"})
            cases[expected.id] = _as_error(lost, missing)
        elif shortfall := _shortfall(cases[expected.id], expected, record):
            cases[expected.id] = _as_error(cases[expected.id], shortfall)
    # A shard sees only its own runner's cards; the plan knows what all the pools could have run.
    known = {"left_out": planned.left_out, "spaces": planned.spaces, "release": planned.release}
    return record.model_copy(update={**known, "cases": list(cases.values())})


def _mismatch(run: Run, planned: Run) -> str:
    """Return how the run differs from what its shard was meant to be, or ""."""
    if run.soc == EMULATED and planned.soc != EMULATED:
        return f"A shard ran on an emulated device, and its pool says {target_of(planned)}"
    if (run.backend, run.soc, _base_release(run)) != (planned.backend, planned.soc, _base_release(planned)):
        return f"A runner has {target_of(run)}, and its pool says {target_of(planned)}"
    if run.tier != planned.tier:
        return f"A shard ran the {run.tier} tier, and the plan is for {planned.tier}"
    return ""


def _base_release(run: Run) -> Version | None:
    """Return the release without its suffix. A pool may say 0.23.0 of an image that has 0.23.0.post1."""
    return Version(Version(run.release).base_version) if run.release else None


def _shortfall(case: CaseResult, expected: CaseResult, run: Run) -> str:
    """Return what a case that is not red lacks of the plan, or ""."""
    verdict = case_verdict(case)
    if verdict.red:
        return ""
    if run.recording:
        return "A shard ran with --record, which turns the accuracy gate off"
    if verdict.state == "skipped":
        return "Every check of a planned case was skipped"
    if not set(case.not_run) <= set(expected.not_run):
        return "A case ran only some of the checks that were planned"
    return ""


def _as_error(case: CaseResult, title: str) -> CaseResult:
    remedy = "Read the log of the case's job, check its pool and its command, then re-run the failed jobs."
    cause = Cause(kind="infrastructure", title=title, remedy=remedy)
    return case.model_copy(update={"outcome": "error", "cause": cause, "waiver": None})
