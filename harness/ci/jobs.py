"""The folder that the planning job hands to the others, and the audit of what comes back."""

import hashlib
import json
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from harness.ci import commits, kubernetes, scripts
from harness.ci.pools import Pool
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
_SET_UP_MINUTES = 120  # to pull an image, fetch models and build the engine


@dataclass(frozen=True)
class ShardRequest:
    """What every shard of a CI run is asked to do."""

    tier: str
    options: Sequence[str]  # for pytest
    pools_file: Path
    recording: bool
    base: str | None  # the commit to run against


def write_plan(
    shards: Sequence[Shard],
    request: ShardRequest,
    checks: Mapping[str, Mapping[str, list[str]]],
    folder: Path,
) -> None:
    """Write jobs.json for GitHub, and for each shard its script, its arguments and the expected record.

    `checks` has the names of the checks that must run, by shard name and case ID.
    """
    planners = {shard.planner for shard in shards}
    left_out = {planner: planner.plan(request.tier).left_out for planner in planners}
    for shard in shards:
        expected = empty_record(shard.planner, Plan(shard.cases, left_out[shard.planner]), request.tier)
        expected.recording = request.recording
        for case in expected.cases:
            case.not_run = checks[shard.name].get(case.id, [])
        if commits.builds_checkout(shard.pool):
            expected.versions = commits.expected_commits(request.base)
        elif commits.project_here():
            expected.notices = [f"The pool {shard.pool_name} tests a release, and not this commit."]
        expected.save(folder / shard.name)
        words = [f"--backend={shard.pool.backend}", f"--cards={shard.pool.cards}"]
        if shard.pool.emulate:
            words += ["--emulate", *_emulated_release(shard.pool)]
        words += _selection(shard, request)
        write_atomically(folder / f"{shard.name}.args", "".join(f"{word}\n" for word in words))
        write_atomically(folder / f"{shard.name}.sh", _script(shard, request))
    write_atomically(folder / _JOBS, json.dumps([job(shard, request) for shard in shards]))


def _selection(shard: Shard, request: ShardRequest) -> list[str]:
    words = [f"--tier={request.tier}", *request.options]
    if request.recording:
        words.append("--record")
    return words + [f"--case={case.id}" for case in shard.cases]


def _emulated_release(pool: Pool) -> list[str]:
    release = commits.pool_options(pool).release
    return [f"--release={release}"] if release else []


def _script(shard: Shard, request: ShardRequest) -> str:
    pool = shard.pool
    cluster_words = [f"--timeout={_case_minutes(shard) * 60}", *_selection(shard, request)]
    if pool.release:
        cluster_words.append(f"--release={pool.release}")
    return scripts.render(
        "job.sh.j2",
        name=shard.name,
        pool=pool,
        base=request.base,
        environment=scripts.environment(pool),
        release_words=shlex.join(_emulated_release(pool)),
        pool_words=shlex.join([f"--pools={request.pools_file}", f"--pool={shard.pool_name}"]),
        cluster_words=shlex.join(cluster_words),
    )


def job(shard: Shard, request: ShardRequest) -> dict[str, str | int]:
    """Return the shard's entry in the workflow's matrix."""
    pool = shard.pool
    minutes = _case_minutes(shard)
    if pool.cluster:  # the driver must end first, or nothing would fetch the logs
        minutes += math.ceil(kubernetes.SECONDS_BESIDES_THE_CASE / 60)
    return {
        "name": shard.name,
        "pool": shard.pool_name,
        "label": pool.label,
        "image": pool.cluster.runner_image if pool.cluster else pool.image,
        "options": pool.options,
        "release": pool.release or "",
        "spanning_case": shard.cases[0].id if pool.cluster else "",
        "submodules": "recursive" if pool.install else "false",
        "base": request.base or "",
        "cache_paths": "\n".join(pool.cache.paths) if pool.cache else "",
        "cache_key": _cache_key(pool),
        "minutes": min(_MOST_MINUTES, minutes),
    }


def _case_minutes(shard: Shard) -> int:
    """Return a generous limit. It is only a backstop, as every wait in a run has its own deadline."""
    return _SET_UP_MINUTES + 4 * math.ceil(shard.seconds / 60)


def _cache_key(pool: Pool) -> str:
    """Return a name that changes with all that the cached files were made from."""
    if not pool.cache:
        return ""
    facts = [version("npu-matrix"), pool.model_dump_json(exclude={"label", "cards", "tiers", "jobs"})]
    for path in pool.cache.inputs:
        listed = commits.git("ls-files", "--stage", "--", path)
        if not listed:
            raise HarnessError(f"a pool's cache has the input '{path}', and git tracks no such file here.")
        facts.append(listed)
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()[:16]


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
    record = run or planned.model_copy(update={"ended": planned.started, "cases": [], "versions": {}})
    cases = {case.id: case for case in record.cases if case.checks}
    for expected in planned.cases:
        if expected.id not in cases:
            emulate = " --emulate" * (planned.soc == EMULATED)
            lost = expected.model_copy(update={"reproduce": f"npu-matrix run --case {expected.id}{emulate}"})
            cases[expected.id] = _as_error(lost, missing)
        elif shortfall := _shortfall(cases[expected.id], expected):
            cases[expected.id] = _as_error(cases[expected.id], shortfall)
    # A shard sees only its own runner's cards; the plan knows what all the pools could have run.
    known = {"left_out": planned.left_out, "spaces": planned.spaces, "release": planned.release}
    notices = list(dict.fromkeys(record.notices + planned.notices))
    return record.model_copy(update={**known, "cases": list(cases.values()), "notices": notices})


def _mismatch(run: Run, planned: Run) -> str:
    """Return how the run differs from what its shard was meant to be, or ""."""
    if run.soc == EMULATED and planned.soc != EMULATED:
        return f"A shard ran on an emulated device, and its pool says {target_of(planned)}"
    if wrong := commits.wrong_commit(run, planned):
        return wrong
    # A commit is known by its hash. Which release it is most like is only a guess.
    same_release = bool(planned.versions) or _is_release(run.release, planned.release)
    if (run.backend, run.soc) != (planned.backend, planned.soc) or not same_release:
        return f"A runner has {target_of(run)}, and its pool says {target_of(planned)}"
    if run.tier != planned.tier:
        return f"A shard ran the {run.tier} tier, and the plan is for {planned.tier}"
    if run.recording and not planned.recording:
        return "A shard ran with --record, which turns the accuracy gate off"
    if planned.recording and not run.recording:
        return "A shard ran without --record, and the plan is to record"
    return ""


def _is_release(found: str | None, wanted: str | None) -> bool:
    """Return whether it is that release. 0.23.0.post1 counts as 0.23.0, and 0.23.0rc1 does not."""
    if not (found and wanted):
        return found == wanted
    if Version(wanted).post is None:
        found = found.partition(".post")[0]
    return Version(found) == Version(wanted)


def _shortfall(case: CaseResult, expected: CaseResult) -> str:
    """Return what a case that is not red lacks of the plan, or ""."""
    verdict = case_verdict(case)
    if verdict.red:
        return ""
    if verdict.state == "skipped":
        return "Every check of a planned case was skipped"
    ran = {check.name for check in case.checks}
    if lacking := [name for name in expected.not_run if name not in ran]:
        return f"A case ran only some of the checks that were planned, and not {lacking[0]}"
    return ""


def _as_error(case: CaseResult, title: str) -> CaseResult:
    remedy = "Read the log of the case's job, check its pool and its command, then re-run the failed jobs."
    cause = Cause(kind="infrastructure", title=title, remedy=remedy)
    return case.model_copy(update={"outcome": "error", "cause": cause, "waiver": None})
