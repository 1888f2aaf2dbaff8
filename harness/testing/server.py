"""A server inside the test's own process, on which to try a check."""

import contextlib
import json
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast
from urllib.parse import parse_qs, urlsplit

from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.engines.engine import Engine
from harness.engines.evidence import Limits
from harness.engines.launch import LaunchContext
from harness.errors import suggestion
from harness.matrix.case import Case
from harness.matrix.loading import read_matrix
from harness.services.errors import RequestFailed
from harness.services.server import Server
from harness.testing.standin.routes import FakeRoutes, Json, worker_report

MIB = 2**20
MATRIX_NAME = "model.layers.0.self_attn.o_proj.weight"
_OTHER_TENSORS = 7  # so that one changed tensor is a small share of them


def make_case(*, model: Json | None = None, serve: Json | None = None, **axes: str | int) -> Case:
    """Return a case of the model `toy`. ``model`` has its catalog entries, and ``axes`` a value for each."""
    matrix = {
        "backend": "ascend",
        "models": {"toy": {"source": "org/toy", "dtype": "float32", **(model or {})}},
        "axes": {"model": "toy", "parallel": "tp1", **axes},
        "serve": serve or {},
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "matrix.yaml")
        file.write_text(json.dumps(matrix), encoding="utf-8")
        read = read_matrix(file)
    for axis, values in read.axes.items():
        if len(values) > 1:
            raise TypeError(f"make_case returns one case, so give `{axis}` one value.")
    return Case(read, {axis: values[0] for axis, values in read.axes.items()})


def write_weights(folder: Path, experts: int = 0) -> None:
    """Write a checkpoint of one tiny matrix."""
    folder.mkdir(parents=True)
    header = json.dumps({MATRIX_NAME: {"dtype": "BF16", "shape": [4], "data_offsets": [0, 8]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"01234567")
    (folder / "config.json").write_text(json.dumps({"num_experts": experts}))
    (folder / "tokenizer_config.json").write_text('{"bos_token": null, "eos_token": "^"}')


class FakeEngine:
    """What checks ask of an engine."""

    honours_rank_pin = True
    mixes_token_masks = True
    wake_refusal = "NZ is on"

    def __init__(self) -> None:
        self.platform = SimpleNamespace(sleep_frees_memory=True)

    def lacks(self, feature: str) -> bool:
        return False

    def precision(self, case: Case) -> str:
        return case.dtype

    def verify(self, case: Case, workers: object) -> list[str]:
        return []

    def reload_calls(self, case: Case, weights: Path) -> list[Json]:
        return [{"method": "reload_weights", "args": [str(weights)]}]


class FakeServer(FakeRoutes, Server):
    """A healthy `Server` with no process behind it. Set an attribute or override a method to plant a fault.

    ``limits`` are fields of `Limits`, as in ``FakeServer(max_model_len=4096)``.
    """

    def __init__(self, case: Case | None = None, folder: Path | None = None, **limits: Any) -> None:
        for name in limits.keys() - Limits.model_fields.keys():
            raise TypeError(f"FakeServer has no limit '{name}'. {suggestion(name, Limits.model_fields)}")
        self.case = case or make_case()
        FakeRoutes.__init__(self, self.case.parallel.dp, limits)
        self.engine = cast(Engine, FakeEngine())
        self.name = "fake"
        self.url = "fake://server"  # nothing listens: use `get`, `post` and `stream`
        self.folder = folder or Path(tempfile.mkdtemp(prefix="fake-server-"))
        if not folder:
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.model_path = self.folder / "weights"
        write_weights(self.model_path)
        self.log = self.folder / "server.log"
        self.log.touch()
        self.site = LaunchContext(
            tuple(range(self.case.cards)), 0, self.name, str(self.model_path), self.folder
        )
        self.workers = []

        self.memory = {"weights": 1000 * MIB, "kv_cache": 9000 * MIB}  # what a sleep frees, by tag
        self.asleep: set[str] = set()  # the tags that are not woken yet
        self.tensors: dict[str, int] = {}  # a checksum for each name
        self.backup: dict[str, int] = {}
        self.load_weights(self.model_path)

    def check_fixtures(self, noise: float = 1e-4) -> tuple[Workloads, LogprobComparator]:
        """Return new `workloads` and `oracle` fixtures for this server."""
        return Workloads(self), LogprobComparator(noise, {})

    def get(self, path: str) -> Any:
        return self.post(path)

    def post(self, path: str, body: object = None, *, rank: int | None = None) -> Any:
        request = json.loads(json.dumps(body or {}))
        url = urlsplit(path)
        query = parse_qs(url.query)
        if url.path == "/is_sleeping":
            return {"is_sleeping": bool(self.asleep)}
        if url.path == "/sleep":
            return self.sleep(int(query.get("level", [1])[0]))
        if url.path == "/wake_up":
            return self.wake_up(set(query.get("tags", self.memory)))
        if url.path == "/collective_rpc" and request["method"] == "reload_weights":
            return self.load_weights(Path(*request["args"]))
        if request.get("model", self.name) != self.name:
            raise RequestFailed(path, 404, f"The model `{request['model']}` does not exist.")
        self.weights_hash = zlib.crc32(repr(self.tensors).encode())
        try:
            reply = self.route(path, request, rank)
        except ValueError as error:
            raise RequestFailed(path, 400, str(error)) from None
        if reply is None:
            raise RequestFailed(path, 404, "FakeServer has no such route. Override `post` to add it.")
        return reply

    def stream(self, path: str, body: object, *, rank: int | None = None) -> Iterator[str]:
        """Yield the whole answer as one event, and then "[DONE]"."""
        yield json.dumps(self.post(path, body, rank=rank))
        yield "[DONE]"

    @contextlib.contextmanager
    def abandon(self, path: str, body: object, *, rank: int | None = None) -> Iterator[None]:
        """Count the request as running until the block ends, and answer nothing."""
        request = cast(Json, body)
        choices = request.get("n", 1)
        if not isinstance(request["prompt"][0], int | str):
            choices *= len(request["prompt"])
        self.gauges["num_requests_running"] += choices
        yield
        self.gauges["num_requests_running"] -= choices

    def gather(self, method: str, *args: str) -> list[Json]:
        replies = []
        for worker in range(self.case.cards):
            dp_rank, rank = divmod(worker, self.case.cards // self.case.parallel.dp)
            replies.append({**self.ask_worker(method, dp_rank, rank), "dp_rank": dp_rank, "rank": rank})
        return replies

    def ask_worker(self, method: str, dp_rank: int, rank: int) -> Json:
        """Return one worker's reply to a call of `gather`."""
        case = self.case
        if method == "npu_matrix_report":
            sizes = {kind: getattr(case.parallel, kind) for kind in ("dp", "tp", "pp", "ep")}
            experts = case.model.experts or 0
            return {
                "pid": 0,
                **worker_report(dp_rank, rank, sizes, case.dtype, experts, self.reported_limits),
            }
        used = sum(size for tag, size in self.memory.items() if tag not in self.asleep)
        replies: dict[str, Json] = {
            "npu_matrix_memory": {"used": used, "weights": 1000 * MIB, "offloaded": 0},
            "npu_matrix_device_memory": {"used": used},
            "npu_matrix_weights": {"checksums": dict(self.tensors)},
            "npu_matrix_dummy_steps": {"steps": 0},
        }
        if self.backup:
            replies["npu_matrix_memory"]["offloaded"] = 1000 * MIB
        return replies[method]

    def sleep(self, level: int) -> None:
        self.backup = self.tensors if level == 1 else {}
        self.tensors = dict.fromkeys(self.tensors, 0)
        self.asleep = {"weights", "kv_cache"}

    def wake_up(self, tags: set[str]) -> None:
        if "weights" in tags and self.backup:
            self.tensors, self.backup = self.backup, {}
        self.asleep -= tags

    def load_weights(self, folder: Path) -> None:
        self.tensors = {f"model.norm.{number}.weight": 1 for number in range(_OTHER_TENSORS)}
        self.tensors[MATRIX_NAME] = zlib.crc32((folder / "model.safetensors").read_bytes())

    def watched(self, factor: float = 1) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def raise_if_gone(self) -> None:
        """Do nothing: it has no process to lose."""

    def stop(self) -> None:
        """Do nothing: it has no process to stop."""
