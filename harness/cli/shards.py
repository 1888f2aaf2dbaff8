"""`npu-matrix shards`: the planning job of a CI run."""

import argparse
import contextlib
import io
import json
from pathlib import Path

import pytest

from harness.ci import jobs
from harness.ci.pools import DEFAULT_FILE, read_pools
from harness.ci.shards import refuse_unserved, split
from harness.cli.run import run_pytest
from harness.errors import HarnessError
from harness.files import nearby
from harness.matrix.case import Case
from harness.matrix.loading import load_matrices
from harness.planning.options import declare
from harness.planning.planner import Planner
from harness.plugin.session import SELECTION
from harness.results.merged import load_runs
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    declare(add, "--tier", "--case", "--matrix", "--backend")
    add("-k", dest="keyword", default="", metavar="EXPRESSION", help="as in pytest")
    add("--release", metavar="VERSION", help="in place of each pool's own")
    add("--pools", type=Path, default=DEFAULT_FILE, metavar="FILE", help=f"default: {DEFAULT_FILE}")
    add("--previous", type=Path, metavar="RUN", help="earlier runs, whose durations balance the shards")
    add("--out", type=Path, metavar="DIR", help="write the plan here, for the jobs and the report")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    # A workflow passes every input, empty or not, and all the IDs in one.
    case_ids = " ".join(arguments.case or []).replace(",", " ").split()
    keyword = " ".join(arguments.keyword.split())
    options = [f"--matrix={nearby(path)}" for path in arguments.matrix or []]
    options += [f"-k={keyword}"] if keyword else []
    backend, release = arguments.backend or "ascend", (arguments.release or "").strip()
    every = {
        name: pool for name, pool in read_pools(arguments.pools, release).items() if pool.backend == backend
    }
    pools = {name: pool for name, pool in every.items() if case_ids or arguments.tier in pool.tiers}
    if not pools:
        raise HarnessError(f"{arguments.pools} has no {backend} pool for the {arguments.tier} tier.")
    matrices = load_matrices(arguments.matrix)
    if not (case_ids or keyword or release):
        refuse_unserved(matrices, every)
    refusals: dict[str, HarnessError] = {}
    deselected: dict[str, list[str]] = {}

    def select(planner: Planner) -> list[Case]:
        cases = _named(planner, case_ids, refusals) if case_ids else planner.plan(arguments.tier).cases
        if not (keyword and cases):
            return cases
        collected = _collected(planner, cases, options)
        deselected.update(collected)
        return [case for case in cases if case.id in collected]

    earlier = list(load_runs(arguments.previous).values()) if arguments.previous else []
    shards = split(matrices, pools, select, earlier)
    planned = {case.id for shard in shards for case in shard.cases}
    for case_id, refusal in refusals.items():
        if case_id.lower() not in planned:
            raise refusal
    if not shards:
        matching = f" that matches -k '{keyword}'" if keyword else ""
        raise HarnessError(f"the {arguments.tier} tier has no case{matching} for any pool.")
    if arguments.out:
        try:
            jobs.write_plan(shards, arguments.tier, options, deselected, arguments.out)
        except OSError as error:
            raise HarnessError(f"cannot write the plan into {arguments.out}: {error.strerror}.") from None
    if arguments.json:
        listed = [{**jobs.job(shard), "cases": [case.id for case in shard.cases]} for shard in shards]
        print(json.dumps({"shards": listed}, indent=2))
        return 0
    for shard in shards:
        size = f"{len(shard.cases):4} cases, about {shard.seconds / 60:.0f} min"
        print(printable(f"{shard.name:16} {shard.pool.label:24} {size}"))
    return 0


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
        self.deselected: dict[str, list[str]] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        selection = session.config.stash[SELECTION]
        for case, selected in selection.selected.items():
            known = selection.known[case.id]
            self.deselected[case.id] = [name for name in known if name not in selected.values()]


def _collected(planner: Planner, cases: list[Case], options: list[str]) -> dict[str, list[str]]:
    """Return the IDs of the cases that -k selects, each with the checks that it leaves out."""
    engine, collector, said = planner.engine, _Collector(), io.StringIO()
    words = [
        "--collect-only",
        "-q",
        f"--backend={engine.platform.name}",
        *(f"--case={case.id}" for case in cases),
    ]
    words += [f"--release={engine.release}", f"--soc={engine.platform.soc}"] if engine.platform.soc else []
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        code = run_pytest([*words, *options], collector)
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise HarnessError(f"pytest could not collect the cases:\n{said.getvalue().strip()}")
    return collector.deselected
