"""`npu-matrix shards`: the planning job of a CI run."""

import argparse
import contextlib
import io
import json
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from harness.ci import commits, jobs
from harness.ci.pools import Pool, read_pools
from harness.ci.shards import Shard, refuse_unserved, split
from harness.cli.run import run_pytest
from harness.errors import HarnessError
from harness.files import nearby
from harness.folders import own_folders
from harness.matrix.case import Case
from harness.matrix.loading import load_matrices
from harness.planning.options import ENGINE_OPTIONS, declare, to_argv
from harness.planning.planner import Planner
from harness.plugin.session import SELECTION
from harness.results.merged import grouped, load_runs
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    declare(add, "--tier", "--case", "--matrix", "--backend", "--emulate", "--record")
    add("-k", dest="keyword", default="", metavar="EXPRESSION", help="as in pytest")
    add("--release", metavar="VERSION", help="in place of each pool's own")
    add("--against", metavar="REVISION", help="also build this commit, and judge the checkout against it")
    add("--pools", type=Path, metavar="FILE", help="default: .github/pools.yaml")
    add("--previous", type=Path, metavar="RUN", help="earlier runs, whose durations balance the shards")
    add("--out", type=Path, metavar="DIR", help="write the plan here, for the jobs and the report")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    # A workflow passes every input, empty or not, and all the IDs in one.
    arguments.case = " ".join(arguments.case or []).replace(",", " ").split()
    arguments.keyword = " ".join(arguments.keyword.split())
    arguments.release = (arguments.release or "").strip()
    request = _request(arguments)
    shards = _split(arguments, request)
    if request.base:
        _require_a_second_build(shards)
    if arguments.out:
        checks = {}
        for own in grouped(shards, lambda shard: shard.planner).values():
            cases = [case for shard in own for case in shard.cases]
            collected = _collected(own[0].pool, cases, request)
            checks.update({shard.name: collected for shard in own})
        try:
            jobs.write_plan(shards, request, checks, arguments.out)
        except OSError as error:
            raise HarnessError(f"cannot write the plan into {arguments.out}: {error.strerror}.") from None
    if arguments.json:
        listed = []
        for shard in shards:
            listed.append({**jobs.job(shard, request), "cases": [case.id for case in shard.cases]})
        print(json.dumps({"shards": listed}, indent=2))
        return 0
    for shard in shards:
        size = f"{len(shard.cases):4} cases, about {shard.seconds / 60:.0f} min"
        print(printable(f"{shard.name:16} {shard.pool.label:24} {size}"))
    return 0


def _request(arguments: argparse.Namespace) -> jobs.ShardRequest:
    options = [f"--matrix={nearby(path)}" for path in arguments.matrix or []]
    if arguments.keyword:
        options.append(f"-k={arguments.keyword}")
    base = None
    if revision := (arguments.against or "").strip():
        base = commits.resolve(revision)
    pools_file = arguments.pools or own_folders().pools
    return jobs.ShardRequest(arguments.tier, options, pools_file, arguments.record, base)


def _split(arguments: argparse.Namespace, request: jobs.ShardRequest) -> list[Shard]:
    case_ids, keyword = arguments.case, arguments.keyword
    every = _pools(arguments, request.pools_file)
    pools = {name: pool for name, pool in every.items() if case_ids or request.tier in pool.tiers}
    if not pools:
        kind = "emulated" if arguments.emulate else arguments.backend or "ascend"
        raise HarnessError(f"{request.pools_file} has no {kind} pool for the {request.tier} tier.")
    matrices = load_matrices(arguments.matrix)
    if not (case_ids or keyword or arguments.release or arguments.emulate):
        refuse_unserved(matrices, every)
    refusals: dict[str, HarnessError] = {}

    def select(planner: Planner, pool: Pool) -> list[Case]:
        cases = _named(planner, case_ids, refusals) if case_ids else planner.plan(request.tier).cases
        if not (keyword and cases):
            return cases
        collected = _collected(pool, cases, request)
        return [case for case in cases if case.id in collected]

    earlier = []
    if arguments.previous:
        earlier = sorted(load_runs(arguments.previous).values(), key=lambda run: run.started)
    shards = split(matrices, pools, select, earlier)
    planned = {case.id for shard in shards for case in shard.cases}
    for case_id, refusal in refusals.items():
        if case_id.lower() not in planned:
            raise refusal
    if not shards:
        matching = f" that matches -k '{keyword}'" if keyword else ""
        raise HarnessError(f"the {request.tier} tier has no case{matching} for any pool.")
    return shards


def _pools(arguments: argparse.Namespace, file: Path) -> dict[str, Pool]:
    """Return the pools of the backend that was asked for."""
    pools = {}
    for name, pool in read_pools(file, arguments.release).items():
        if pool.backend == (arguments.backend or "ascend") and pool.emulate == arguments.emulate:
            pools[name] = pool
    return pools


def _require_a_second_build(shards: list[Shard]) -> None:
    for shard in shards:
        if shard.pool.cluster:
            raise HarnessError(f"--against cannot run {shard.cases[0].id}, which spans hosts.")
        if not commits.builds_checkout(shard.pool):
            raise HarnessError(
                f"--against needs pools that build the checkout, and {shard.pool_name} tests a release. "
                "Give it `install`, or take it out of this tier."
            )


def _named(planner: Planner, case_ids: list[str], refusals: dict[str, HarnessError]) -> list[Case]:
    """A case need not be valid on every chip and release."""
    cases = {}
    for case_id in case_ids:
        try:
            case = planner.case(case_id)
            cases[case.id] = case
        except HarnessError as error:
            refusals.setdefault(case_id, error)
    return list(cases.values())


class _Collector:
    def __init__(self) -> None:
        self.checks: dict[str, list[str]] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for case, selected in session.config.stash[SELECTION].selected.items():
            self.checks[case.id] = list(selected.values())


def _collected(pool: Pool, cases: list[Case], request: jobs.ShardRequest) -> dict[str, list[str]]:
    """Return the names of the checks that a shard would run, by the IDs of the cases that have any."""
    collector, said = _Collector(), io.StringIO()
    words = ["--collect-only", "-qq", f"--tier={request.tier}", *request.options]
    words += ["-p", "no:unraisableexception"]  # no test runs, and its garbage collections are slow
    words += to_argv(argparse.Namespace(**asdict(commits.pool_options(pool))), *ENGINE_OPTIONS)
    words += [f"--case={case.id}" for case in cases]
    if request.recording:
        words.append("--record")
    if request.base:  # it has checks of its own. Nothing is started, so any build stands for the base.
        words.append(f"--against={Path() if pool.emulate else sys.executable}")
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        code = run_pytest(words, collector)
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise HarnessError(f"pytest could not collect the cases:\n{said.getvalue().strip()}")
    return collector.checks
