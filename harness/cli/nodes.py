"""`npu-matrix nodes`: runs a case that spans several hosts, by hand or in a Kubernetes cluster."""

import argparse
import re
import signal
import sys
import time
import uuid
from pathlib import Path

from harness.ci.commits import pool_options
from harness.ci.kubernetes import WAIT_SECONDS, ClusterJob, Pods, manifest, pod_setup, run_job
from harness.ci.pools import Cluster, Pool, read_pools
from harness.cli.run import run_pytest
from harness.engines.detect import open_engine
from harness.engines.engine import Engine
from harness.engines.launch import node_count
from harness.errors import HarnessError, suggestion
from harness.folders import own_folders
from harness.matrix.loading import load_matrices
from harness.planning.options import ENGINE_OPTIONS, declare, engine_options, to_argv
from harness.planning.planner import Planner
from harness.services.multinode.follower import Follower
from harness.services.multinode.leader import GroupStarter
from harness.services.multinode.member import Member
from harness.terminal import printable

_RUN_OPTIONS = ("--matrix", "--tier", "--record", "--results")
_JOIN_OPTIONS = (*_RUN_OPTIONS, *ENGINE_OPTIONS, "--cards", "--cold", "--baselines")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    join = actions.add_parser("join", help="be one host of a group; run it on each")
    run = actions.add_parser("run", help="create pods in a cluster, run a case in them, and delete them")
    delete = actions.add_parser("delete", help="delete the pods of a run that was killed")
    for each, action in ((join, _join), (run, _run), (delete, _delete)):
        each.set_defaults(action=action)
    for each in (join, run):
        each.add_argument("--case", required=True, metavar="ID")
        each.add_argument(
            "--wait", type=_seconds, default=WAIT_SECONDS, metavar="SECONDS", help="for all hosts to appear"
        )
        each.add_argument("-k", metavar="EXPRESSION", help="only the checks that match, as in pytest")
    for each in (run, delete):
        each.add_argument("--pools", type=Path, metavar="FILE", help="default: .github/pools.yaml")
        each.add_argument("--pool", required=True, metavar="NAME", help="a pool that has a `cluster`")
        each.add_argument("--name", type=_name, required=each is delete, help="of the LeaderWorkerSet")
    declare(join.add_argument, *_JOIN_OPTIONS)
    join.add_argument("--port", type=_port, default=29400, help="where the leader listens (default: 29400)")
    declare(run.add_argument, *_RUN_OPTIONS, "--release")
    run.add_argument("--timeout", type=_seconds, default=14400, metavar="SECONDS", help="for the case itself")
    run.add_argument("--requirements", type=Path, metavar="FILE", help="for pip in the pods: npu-matrix")
    delete.add_argument("--results", type=Path, metavar="DIR", help="first fetch the run's logs into it")
    run.add_argument("--dry-run", action="store_true", help="print the manifest, and create nothing")


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled job must clean up too
    return int(arguments.action(arguments))


class _Leader:
    """The pytest plugin that makes a run the leader of a group."""

    def __init__(self, member: Member) -> None:
        self._member = member

    def pytest_matrix_starter(self, engine: Engine) -> GroupStarter:
        return GroupStarter(engine, self._member)


def _join(arguments: argparse.Namespace) -> int:
    member = Member.from_environment(arguments.port, arguments.wait)
    if member.rank == 0:
        words = ["-n0", "-o", "matrix_command=npu-matrix nodes join"]
        words += to_argv(arguments, "--case", *_JOIN_OPTIONS)
        return run_pytest([*words, "-k", arguments.k or ""], _Leader(member))
    planner = Planner(load_matrices(arguments.matrix), open_engine(engine_options(arguments)), None)
    Follower(member, planner, _progress).follow(planner.case(arguments.case), arguments.cards)
    return 0


def _run(arguments: argparse.Namespace) -> int:
    pool, cluster = _pool(arguments, arguments.release)
    engine = open_engine(pool_options(pool))
    case = Planner(load_matrices(arguments.matrix), engine, None).case(arguments.case)
    hosts = node_count(case.parallel, pool.cards)
    if hosts > cluster.hosts:
        raise HarnessError(
            f"{case.id} needs {hosts} hosts of {pool.cards} cards; the pool has {cluster.hosts}."
        )
    name = arguments.name or f"npu-matrix-{uuid.uuid4().hex[:8]}"
    text = manifest(name, pool, cluster, hosts)
    if arguments.dry_run:
        print(text)
        return 0
    join = [f"--backend={pool.backend}", f"--cards={pool.cards}"]
    join += to_argv(arguments, "--case", "--wait", "--tier", "--record")
    join += [f"--matrix={_in_working_folder(path)}" for path in arguments.matrix or ()]
    results = arguments.results or Path("results", name)
    if arguments.k:
        join.append(f"-k={arguments.k}")
    setup = pod_setup(pool, cluster, arguments.requirements and _in_working_folder(arguments.requirements))
    job = ClusterJob(text, hosts, setup, bool(pool.install), join, results, arguments.wait, arguments.timeout)
    code = run_job(job, Pods(name, cluster.namespace), _progress)
    _progress(f"the results are in {results}")
    return code


def _delete(arguments: argparse.Namespace) -> int:
    pods = Pods(arguments.name, _pool(arguments, None)[1].namespace)
    try:
        if arguments.results and pods.exists():
            pods.rescue_results(arguments.results, _progress)
    finally:
        pods.delete()
    return 0


def _pool(arguments: argparse.Namespace, release: str | None) -> tuple[Pool, Cluster]:
    file = arguments.pools or own_folders().pools
    pools = read_pools(file, release)
    pool = pools.get(arguments.pool)
    if not (pool and pool.cluster):
        hint = suggestion(arguments.pool, (name for name in pools if pools[name].cluster))
        raise HarnessError(f"{file} has no pool '{arguments.pool}' with a `cluster`. {hint}")
    return pool, pool.cluster


def _in_working_folder(path: Path) -> Path:
    if not path.resolve().is_relative_to(Path.cwd()):
        raise HarnessError(f"{path} is outside the working folder, which is all that the pods are given.")
    return path.resolve().relative_to(Path.cwd())


def _progress(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {printable(text)}", file=sys.stderr, flush=True)


def _name(text: str) -> str:
    # Kubernetes appends ranks and a revision hash, within a label's 63 characters.
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError("expected up to 40 small letters, digits and dashes, from a letter")
    return text


def _seconds(text: str) -> int:
    return _within(text, 1_000_000)


def _port(text: str) -> int:
    return _within(text, 65535)


def _within(text: str, most: int) -> int:
    if not (text.isdecimal() and 0 < int(text) <= most):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {most:,}, not '{text}'")
    return int(text)
