"""What only real vLLM can show. The shipped CPU matrices judge its answers."""

import contextlib
import os
import signal
import threading
from pathlib import Path

import psutil
import pytest

from harness.cards.leases import Lease
from harness.engines.detect import open_engine
from harness.files import SHIPPED
from harness.matrix.loading import load_matrices
from harness.planning.planner import Planner
from harness.platforms.platform import Options
from harness.services.deployment import MAIN, Deployment
from harness.services.errors import ServerFault
from harness.services.starter import Starter
from tests.services.processes import alive

pytestmark = pytest.mark.engine

BACKEND = open_engine(Options("cpu"))


@pytest.fixture(scope="module")
def starter():
    with contextlib.closing(Starter(BACKEND)) as starter:
        yield starter


@pytest.fixture
def start(starter, tmp_path):
    def start(case_id, matrices=SHIPPED / "matrices", starter=starter):
        case = Planner(load_matrices([matrices]), BACKEND, None).case(case_id)
        server = Deployment(case, Lease(tuple(range(case.cards)), ()), tmp_path).start(MAIN, starter, case)
        stack.callback(server.stop)
        return server

    with contextlib.ExitStack() as stack:
        yield start


def complete(server, **options):
    body = {"model": server.name, "prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return server.post("/v1/completions", body | options)["choices"][0]["text"]


@pytest.mark.parametrize("launcher", ["", "-external"])
def test_a_dp_server_stays_on_loopback_and_leaves_nothing_even_with_a_request_in_flight(start, launcher):
    server = start(f"tiny_qwen_moe-dp2_ep-eager-sleep1{launcher}")
    assert [(w["dp_rank"], w["experts"]["local"]) for w in server.evidence()] == [(0, 4), (1, 4)]
    processes = server.tree.processes()
    sockets = [connection for process in processes for connection in process.net_connections("tcp")]
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    mapped = {Path(area.path) for process in processes for area in process.memory_maps()}

    threading.Timer(0.5, server.stop).start()
    with pytest.raises(ServerFault, match="has been stopped"):
        complete(server, max_tokens=500, prompt=["Hello"] * 256)
    assert not alive(processes)
    assert not server.site.scratch.exists()
    assert not [path for path in mapped if path.is_relative_to("/dev/shm") and path.exists()]


def test_a_stopped_worker_is_noticed_and_its_stacks_are_saved(start):
    server = start("tiny_qwen-tp2-eager-sleep0")
    worker = server.evidence()[1]["pid"]
    os.kill(worker, signal.SIGSTOP)
    assert server.get("/health") == ""
    with pytest.raises(ServerFault, match=f"froze: .*pid {worker} is stopped"):
        complete(server)
    stacks = (server.folder / "stacks.txt").read_text()
    assert f"pid {worker}" in stacks
    assert "in all_reduce" in stacks  # the other rank, which waits for it


def test_a_killed_worker_is_a_fault_with_a_cause(start):
    server = start("tiny_qwen-tp2-eager-sleep0")
    os.kill(server.evidence()[1]["pid"], signal.SIGKILL)
    with pytest.raises(ServerFault) as raised:
        complete(server)
    assert raised.value.cause.line


def test_a_launch_that_the_engine_rejects_is_told_with_its_cause(start, tmp_path):
    matrix = tmp_path / "matrix.yaml"
    matrix.write_text("backend: cpu\nmodels: {m: {generated: qwen3}}\naxes: {model: m, parallel: tp3}")
    with pytest.raises(ServerFault, match=r"(?s)before it was ready.*divisible by tensor parallel size"):
        start("m-tp3", matrix)


def test_a_cold_start_answers_as_a_warm_one(start):
    case_id = "tiny_qwen-tp2-eager-sleep0"
    with contextlib.closing(Starter(open_engine(Options("cpu", cold=True)))) as cold:
        server = start(case_id, starter=cold)
    assert complete(server) == complete(start(case_id))
