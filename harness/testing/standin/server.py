"""The stand-in for `vllm serve`: the fake routes in front of one process for each worker.

It runs eagerly and cannot sleep. Plant a fault with these variables, in a matrix's `env` or the host's:

STANDIN_FAULT          any of `FAULTS`, separated by commas
STANDIN_FAULT_WORKER   keeps a worker's fault to this one of the DP x PP x TP workers
STANDIN_LOG            a file to print before `crash`
"""

import argparse
import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from . import npu_smi
from .routes import FakeRoutes, Json, worker_report

FAULTS = {
    "exit": "the server exits with 0 before it listens",
    "crash": "the server exits with 1 before it listens",
    "freeze": "a worker hangs in its second request",
    "die": "a worker is killed in its second request",
    "raise": "a worker raises an exception in every request after its first",
}


def _has_fault(fault: str, worker: int | None = None) -> bool:
    chosen = set(os.environ.get("STANDIN_FAULT", "").split(",")) - {""}
    if not chosen <= set(FAULTS):
        sys.exit(f"STANDIN_FAULT names an unknown fault. Choose from: {', '.join(FAULTS)}.")
    if worker is not None and os.environ.get("STANDIN_FAULT_WORKER", str(worker)) != str(worker):
        return False
    return fault in chosen


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int)
    for short, kind in (("tp", "tensor"), ("pp", "pipeline"), ("dp", "data")):
        parser.add_argument(f"--{kind}-parallel-size", dest=short, type=int, default=1)
    parser.add_argument("--enable-expert-parallel", dest="ep", action="store_true")
    parser.add_argument("--served-model-name")
    parser.add_argument("--worker-extension-cls")
    parser.add_argument("--dtype", default="bfloat16")
    return parser.parse_known_args(words[1:], argparse.Namespace(model=words[0]))[0]


class StandinWorker:
    """What runs in a worker's process. The harness's own worker extension is mixed in, as vLLM does."""

    def __init__(self, options: argparse.Namespace, limits: Json, number: int) -> None:
        dp_rank, self.rank = divmod(number, options.tp * options.pp)
        self.vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_rank=dp_rank))
        experts = json.loads(Path(options.model, "config.json").read_text()).get("num_experts")
        self._report = worker_report(dp_rank, self.rank, vars(options), options.dtype, experts, limits)
        self._number = number
        self._requests = 0
        npu_smi.occupy(int(os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")[number]))

    def npu_matrix_report(self) -> Json:
        eager = {"graph_mode": "NONE", "replays": {}, "ge_graphs": 0, "nz_mode": 0, "linear_layers": []}
        return {**self._report, "pid": os.getpid(), "ascend": eager}

    def check_health(self) -> None:
        """Return once the worker has started."""

    def execute_model(self) -> None:
        self._requests += 1
        if self._requests == 1:  # the harness's own, which shows that the server is ready
            return
        if _has_fault("freeze", self._number):
            time.sleep(3600)
        if _has_fault("die", self._number):
            os.kill(os.getpid(), signal.SIGKILL)
        if _has_fault("raise", self._number):
            raise RuntimeError("The stand-in was told to raise this.")


class _WorkerProcess:
    def __init__(self, options: argparse.Namespace, limits: Json, number: int) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        if os.fork() == 0:
            try:
                self._pipe.close()
                extension = pkgutil.resolve_name(options.worker_extension_cls)
                _answer_calls(
                    theirs, type("NPUWorker", (StandinWorker, extension), {})(options, limits, number)
                )
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()

    def call(self, method: str, *arguments: object) -> object:
        try:
            self._pipe.send((method, arguments))
            result = self._pipe.recv()
        except (EOFError, OSError):  # the worker has died, so `_exit_with_worker` is about to end us
            threading.Event().wait()
        if isinstance(result, Exception):
            raise RuntimeError(f"Worker failed with error '{result}'")
        return result


def _answer_calls(pipe: Any, worker: StandinWorker) -> None:
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(worker, method)(*arguments))
        except Exception as error:
            traceback.print_exc()
            pipe.send(error)


def _exit_with_worker(*_: object) -> None:
    if os.waitpid(-1, os.WNOHANG)[0]:  # the signal also comes when a worker is stopped
        print("ERROR Worker proc VllmWorker died unexpectedly, shutting down executor.")
        os._exit(1)


class _StandinRoutes(FakeRoutes):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options.dp, {})
        signal.signal(signal.SIGCHLD, _exit_with_worker)
        self._name = options.served_model_name
        self._per_rank: int = options.tp * options.pp
        numbers = range(options.dp * self._per_rank)
        self._workers = [_WorkerProcess(options, self.reported_limits, number) for number in numbers]
        self._calling = threading.Lock()
        self._call(self._workers, "check_health")

    def route(self, path: str, body: Json, rank: int | None) -> Json | str | None:
        if body.get("model", self._name) != self._name:
            return None
        if path == "/v1/models":
            return {"data": [{"id": self._name, "max_model_len": self.reported_limits["max_model_len"]}]}
        if path == "/collective_rpc":
            results = self._call(self._workers, body["method"], *body.get("args", ()))
            return {"results": results[: self._per_rank]}  # as in vLLM, only those of DP rank 0
        return super().route(path, body, rank)

    def _complete(self, index: int, prompt: str | Sequence[int], body: Json, rank: int | None) -> Json:
        if rank is None:
            rank = next(self.balancer)
        first = rank * self._per_rank
        self._call(self._workers[first : first + self._per_rank], "execute_model")
        return super()._complete(index, prompt, body, rank)

    def _call(self, workers: list[_WorkerProcess], method: str, *arguments: object) -> list[object]:
        with self._calling:
            return [worker.call(method, *arguments) for worker in workers]


class _StandinHandler(BaseHTTPRequestHandler):
    routes: _StandinRoutes

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        pin = self.headers["X-data-parallel-rank"]
        status = 200
        try:
            reply = self.routes.route(self.path, body, int(pin) if pin else None)
        except ValueError as error:
            status, reply = 400, {"error": {"message": str(error)}}
        except RuntimeError as error:
            status, reply = 500, {"error": {"message": str(error)}}
        if reply is None:
            status, reply = 404, ""
        if status == 200 and body.get("stream"):
            reply = f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n"
        kind = "text/plain"
        if isinstance(reply, dict):
            kind, reply = "application/json", json.dumps(reply)
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(reply.encode())))
        self.end_headers()
        self.wfile.write(reply.encode())

    do_GET = do_POST

    def log_message(self, *_: object) -> None:
        """Keep requests out of the log."""


def main() -> None:
    if _has_fault("exit") or _has_fault("crash"):
        if log := os.environ.get("STANDIN_LOG"):
            sys.stdout.buffer.write(Path(log).read_bytes())
        sys.exit(int(_has_fault("crash")))
    options = _parse(sys.argv[2:])
    _StandinHandler.routes = _StandinRoutes(options)
    print("INFO The stand-in server is ready.")
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", options.port), _StandinHandler).serve_forever()
