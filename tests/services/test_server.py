"""Starter and Server, on the stand-in engine."""

import contextlib
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.cards.leases import Lease
from harness.engines.detect import open_engine
from harness.errors import HarnessError
from harness.matrix.loading import load_matrices
from harness.planning.planner import Planner
from harness.platforms.platform import Options
from harness.services import watchdog
from harness.services.deployment import MAIN, Deployment
from harness.services.errors import EngineFailed, RequestFailed, ServerFault
from harness.services.starter import Starter
from tests.services.processes import alive, wait_for


@pytest.fixture
def start(standin_host, monkeypatch, tmp_path):
    monkeypatch.setattr(watchdog, "_LOOK_SECONDS", 0.05)
    monkeypatch.setattr("harness.services.process._STACK_SECONDS", 0)

    def start(warm=False, settings="", **env):
        for name, value in (standin_host.env | env).items():
            monkeypatch.setenv(name, value)
        matrix = standin_host.write_matrix(
            "axes: {model: toy, parallel: dp2, graph: eager, nz: 0}" + settings
        )
        engine = open_engine(Options("ascend"))
        engine.warm_start = warm
        case = Planner(load_matrices([matrix]), engine, None).case("toy-dp2-eager-nz0")
        starter = stack.enter_context(contextlib.closing(Starter(engine)))
        server = Deployment(case, Lease((0, 1), ()), tmp_path / "case").start(MAIN, starter, case)
        stack.callback(server.stop)
        return server

    with contextlib.ExitStack() as stack:
        yield start


def complete(server):
    return server.post("/v1/completions", {"model": server.name, "prompt": "Hi", "max_tokens": 2})


def say(server, text):
    """Write to the server's own output."""
    Path(f"/proc/{server.tree.pid}/fd/1").write_text(text + "\n")


def test_a_server_answers_past_any_proxy_and_is_gone_after_stop(start):
    server = start(http_proxy="not a proxy", HTTP_PROXY="not a proxy", HF_TOKEN="hf_not_for_logs")
    assert complete(server)["usage"]["completion_tokens"] == 2
    assert [worker["dp_rank"] for worker in server.evidence()] == [0, 1]
    assert server.workers[1].ascend.graph_mode == "NONE"
    first, last = server.stream("/v1/completions", {"prompt": "Hi", "max_tokens": 2, "stream": True})
    assert (json.loads(first)["usage"]["completion_tokens"], last) == (2, "[DONE]")
    with pytest.raises(RequestFailed, match="/v1/completions answered HTTP 404"):
        server.post("/v1/completions", {"model": "another", "prompt": "Hi"})
    with pytest.raises(HarnessError, match=r"no_such_method failed on DP rank 0, worker 0:\nTraceback"):
        server.gather("no_such_method")

    say(server, "the token is hf_not_for_logs")
    processes = server.tree.processes()
    server.stop()
    assert len(processes) >= 3
    assert not alive(processes)
    assert not server.site.scratch.exists()
    assert "the token is ***" in server.log.read_text()
    assert "--data-parallel-size 2" in json.loads((server.folder / "command.json").read_text())["command"]
    with pytest.raises(ServerFault, match="has been stopped"):
        complete(server)


def test_an_exit_with_code_0_is_a_fault(start):
    with pytest.raises(ServerFault, match="The server exited with code 0 before it was ready"):
        start(STANDIN_FAULT="exit")


def test_a_crash_is_told_with_its_cause_even_if_the_warm_import_failed_first(start, tmp_path):
    log = tmp_path / "printed"
    log.write_text("starting\nOSError: [Errno 28] No space left on device\n" + "shutting down\n" * 200)
    with pytest.raises(ServerFault, match=r"line 3: OSError: \[Errno 28\]") as raised:
        start(warm=True, STANDIN_FAULT="crash", STANDIN_LOG=str(log))
    assert raised.value.cause.kind == "infrastructure"


def test_a_freeze_is_noticed_although_health_answers(start):
    server = start(STANDIN_FAULT="freeze", STANDIN_FAULT_WORKER="0", NPU_MATRIX_STALL_SECONDS="0.6")
    processes = server.tree.processes()
    with pytest.raises(ServerFault, match="The server froze: it made no progress") as raised:
        server.post("/v1/completions", {"model": server.name, "prompt": "Hi"}, rank=0)
    assert raised.value.cause.kind == "product"
    assert not alive(processes)


def test_a_stopped_worker_is_named_long_before_the_stall_limit(start, monkeypatch):
    monkeypatch.setattr(watchdog, "_STOPPED_SECONDS", 0)
    server = start()
    worker = server.evidence()[1]["pid"]
    os.kill(worker, signal.SIGSTOP)
    with pytest.raises(ServerFault, match=f"pid {worker} is stopped") as raised:
        server.evidence()
    assert raised.value.cause.kind == "undetermined"


def test_a_dead_engine_is_noticed_although_its_api_server_holds_the_request(start, monkeypatch):
    monkeypatch.setattr(watchdog, "_LAST_WORDS_SECONDS", 0.1)
    server = start(STANDIN_FAULT="freeze", STANDIN_FAULT_WORKER="0", NPU_MATRIX_STALL_SECONDS="10")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(server.post, "/v1/completions", {"prompt": "Hi"}, rank=0)
        prefix = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:1] "
        say(server, f"{prefix}EngineCore encountered a fatal error.\n{prefix}RuntimeError: \x1b]0;odd\x07")
        with pytest.raises(ServerFault, match=r"(?s)logged a fatal error.*RuntimeError: .x1b") as raised:
            waiting.result()
    assert raised.value.cause.kind == "product"


def test_an_exception_in_a_worker_of_a_live_server_fails_the_check_unless_the_log_excuses_it(
    start, monkeypatch
):
    monkeypatch.setattr("harness.services.endpoint._LOG_SECONDS", 0)
    server = start(STANDIN_FAULT="raise")
    with pytest.raises(EngineFailed, match="answered HTTP 500"):
        server.post("/v1/completions", {"prompt": "Hi"}, rank=0)
    with pytest.raises(RequestFailed) as ours:
        server.rpc("no_such_method")
    say(server, "torch_npu.NotEmulated: aclrtUnmapMem is not emulated")
    wait_for(lambda: "is not emulated" in server.log.read_text())
    with pytest.raises(RequestFailed, match="aclrtUnmapMem is not emulated") as excused:
        server.post("/v1/completions", {"prompt": "Hi"}, rank=0)
    assert type(ours.value) is type(excused.value) is RequestFailed


def test_the_record_of_a_command_has_no_secret_and_keeps_its_counts(start):
    settings = """
serve: {max-model-len: 131072, otlp-traces-endpoint: 'http://me:hunter1@collector'}
env: {MAX_TOKEN: 131072, PGPASSWORD: 'hun"ter2', OBS_SK: hunter3, STORE: 's3://me:a@hunter4@b'}
"""
    text = (start(settings=settings).folder / "command.json").read_text()
    assert not re.search("hunter|ter2", text)
    assert "--max-model-len 131072" in json.loads(text)["command"]


def test_progress_keeps_the_watchdog_quiet(monkeypatch):
    clock = [0]
    monkeypatch.setattr(watchdog.time, "monotonic", lambda: clock[0])
    dog, verdicts = watchdog.Watchdog(), []
    for clock[0], tokens in [(50, 1), (100, 2), (150, 2), (161, 2)]:
        verdicts.append(dog.verdict(tokens, [], timeout=60))
    assert verdicts[:3] == [None] * 3
    assert "no progress for 61 s" in verdicts[3]


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_stall_limit_is_refused(monkeypatch, text):
    monkeypatch.setenv("NPU_MATRIX_STALL_SECONDS", text)
    with pytest.raises(HarnessError, match=f"must be a number of seconds above 0, not '{text}'"):
        watchdog.stall_seconds(60)
