"""The checks of a chaos run, and the plugin that strikes at them. `benchmarks.chaos` runs it."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pytest

from harness.engines.engine import Engine
from harness.engines.launch import LaunchContext
from harness.matrix.case import Case
from harness.plugin.session import case_of, check_name
from harness.services.server import Server
from harness.services.starter import Starter

CHECKS = ("test_before", "test_during", "test_after")


class Fault(NamedTuple):
    victim: str  # server, engine worker, supervisor, xdist worker or controller
    signal: str
    phase: str  # collecting, leased, starting, checking or stopping


def journal(folder: Path, kind: str) -> list[dict[str, Any]]:
    """What the runs on the host have noted, apart from their records."""
    lines = (folder / "journal").read_text().split("\n")[:-1]
    return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _run_folder() -> Path:
    return Path(os.environ["CHAOS_RUN"])


def _note(kind: str, **facts: object) -> None:
    with (_run_folder().parent / "journal").open("a") as file:
        file.write(json.dumps({"kind": kind, "run": _run_folder().name, **facts}) + "\n")


def _strike(phase: str, case: Case | None = None, server: Server | None = None) -> None:
    """Each fault strikes once. It belongs to the case whose `fault` axis has its number."""
    for number, fields in enumerate(json.loads((_run_folder() / "faults.json").read_text())):
        fault = Fault(*fields)
        if fault.phase != phase or (case and case.axes["fault"] != f"f{number}"):
            continue
        with contextlib.suppress(FileExistsError):
            (_run_folder() / f"struck{number}").touch(exist_ok=False)
            victim = _victim(fault.victim, server)
            _note("fault", fault=fault, case=case and case.id)
            victim.send_signal(signal.Signals[fault.signal])


def _victim(kind: str, server: Server | None) -> psutil.Process:
    if kind in ("xdist worker", "controller"):
        return psutil.Process(os.getppid() if kind == "controller" else os.getpid())
    assert server
    process = psutil.Process(server.tree.pid)
    if kind == "supervisor":
        return psutil.Process(process.ppid())
    if kind == "server":
        return process
    deadline = time.monotonic() + 60
    while not (children := process.children(recursive=True)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return max(children, key=lambda child: "Worker" in child.name())


def _watch_cards(server: Server) -> None:
    """Notes the server's processes, and any of another server's that are alive on its cards."""
    processes = []
    for process in server.tree.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append((process.pid, process.create_time()))
    _note("server", name=server.name, cards=server.site.cards, processes=processes)
    for other in journal(_run_folder().parent, "server"):
        if other["name"] != server.name and set(other["cards"]) & set(server.site.cards):
            for pid, created in other["processes"]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if (process := psutil.Process(pid)).create_time() == created and is_alive(process):
                        _note("shared", case=server.case.id, pid=pid)


class StrikingStarter(Starter):
    latest: Server | None = None

    def spawn(self, case: Case, site: LaunchContext, lease_fds: Sequence[int], folder: Path) -> Server:
        _strike("leased", case)
        server = StrikingStarter.latest = super().spawn(case, site, lease_fds, folder)
        _watch_cards(server)
        _strike("starting", case, server)
        return server


def pytest_matrix_starter(engine: Engine) -> Starter:
    return StrikingStarter(engine)


def pytest_collection(session: pytest.Session) -> None:
    if hasattr(session.config, "workerinput"):
        _strike("collecting")


def pytest_runtest_teardown(item: pytest.Item) -> None:
    if check_name(item) == CHECKS[-1]:
        _strike("stopping", case_of(item), StrikingStarter.latest)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or report.failed):
        _note("reported", test=report.nodeid.partition("::")[2])


def _generate(server: Server, request: pytest.FixtureRequest) -> None:
    _watch_cards(server)
    server.post("/v1/completions", {"model": server.name, "prompt": "Hello", "max_tokens": 4})
    _note("answered", test=request.node.name)


def test_before(server: Server, request: pytest.FixtureRequest) -> None:
    _generate(server, request)


def test_during(case: Case, server: Server, request: pytest.FixtureRequest) -> None:
    _strike("checking", case, server)
    time.sleep(0.2)  # for the blow to land
    _generate(server, request)


def test_after(server: Server, request: pytest.FixtureRequest) -> None:
    _generate(server, request)
