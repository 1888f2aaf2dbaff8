"""A server that is already up, as `--url` names it. It is not ours, so nothing here stops or signals it."""

import contextlib
import json
import os
import re
import threading
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness.cards.leases import Lease
from harness.engines.evidence import Limits
from harness.engines.launch import LaunchContext
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.services.client import Client
from harness.services.deployment import MAIN, Deployment
from harness.services.errors import RequestFailed
from harness.services.metrics import Metrics
from harness.services.server import Server
from harness.services.starter import Starter, begin_log, scratch_of
from harness.services.tree import ProcessSpec, ProcessTree

_ANSWER_SECONDS = 10.0

# Any other route may put the server to sleep, pause it, or change it in some other way.
_HARMLESS = re.compile(r"/(v1/(models|(chat/)?completions)|(de)?tokenize|metrics|health|version|is_\w+)$")


class NotAvailable(Exception):
    """The attached server cannot, or may not, do what a check asks. The check is skipped, and named."""


class _NoProcesses(ProcessTree):
    """Stands in for the processes of a server that we did not start."""

    def __init__(self, log: Path) -> None:
        self.spec = ProcessSpec([], dict(os.environ), str(log), scratch="", grace=0)
        self.ended = threading.Event()
        self._status = {}

    def was_killed(self) -> bool:
        return False

    def stop(self) -> bool:
        self.ended.set()
        return True


class AttachedServer(Server):
    """Has our probe only if `npu-matrix serve` started it on this host."""

    def __init__(
        self, case: Case, starter: Starter, site: LaunchContext, host: str, log: Path, may_control: bool
    ) -> None:
        super().__init__(case, starter.engine, site, _NoProcesses(log), starter.stall, host)
        self._may_control = may_control
        self._has_probe = site.scratch.is_dir() and not case.roles
        self._process.mark_ready()

    @cached_property
    def limits(self) -> Limits:
        """Return what the server tells of its limits. The rest come from the case, or vLLM's defaults."""
        if self._has_probe:
            return super().limits
        serve = self.case.serve
        metrics = Metrics(self._client.peek("/metrics", _ANSWER_SECONDS) or "")
        return Limits(
            max_model_len=self.get("/v1/models")["data"][0]["max_model_len"],
            max_num_seqs=serve.get("max-num-seqs", 256),
            max_num_batched_tokens=serve.get("max-num-batched-tokens", 2048),
            block_size=int(metrics.cache_setting("block_size") or 128),
            prefix_caching=metrics.cache_setting("enable_prefix_caching") == "True",
            capture_sizes=serve.get("compilation-config", {}).get("cudagraph_capture_sizes", []),
        )

    @property
    def has_experts(self) -> bool:
        return super().has_experts if self._has_probe else self.case.model.experts != 0

    def read_log(self) -> str:
        raise NotAvailable("it needs the log of the server behind --url")

    def gather(self, method: str, *args: str) -> list[dict[str, Any]]:
        if not self._has_probe:
            raise NotAvailable("it needs our probe, which the server behind --url does not have")
        return super().gather(method, *args)

    def post(self, path: str, body: object = None, *, rank: int | None = None) -> Any:
        route = path.partition("?")[0]
        if not (self._may_control or _asks_for_report(route, body) or _HARMLESS.match(route)):
            raise NotAvailable(f"it would call {route} on the server behind --url. --may-control allows that")
        with _needing_route(route):
            return super().post(path, body, rank=rank)

    def get(self, path: str) -> Any:
        with _needing_route(path):
            return super().get(path)


def _asks_for_report(route: str, body: Any) -> bool:
    if route != "/collective_rpc" or not isinstance(body, dict) or body.get("method") != "npu_matrix_gather":
        return False
    return list(body.get("args", ()))[1:] == ["npu_matrix_report"]


@contextlib.contextmanager
def _needing_route(route: str) -> Iterator[None]:
    try:
        yield
    except RequestFailed as failure:
        if failure.status != 404 or route.startswith("/v1/"):
            raise
        raise NotAvailable(f"the server behind --url has no {route}; see VLLM_SERVER_DEV_MODE") from None


class AttachedDeployment(Deployment):
    """Leases no card and starts nothing."""

    def __init__(self, case: Case, folder: Path, url: str, may_control: bool) -> None:
        super().__init__(case, Lease((), ()), folder)
        self._url = url
        self._may_control = may_control

    def start(self, name: str, starter: Starter, case: Case, first_card: int = 0) -> Server:
        if name != MAIN:
            raise HarnessError("a run with --url starts no server.")
        address = urlsplit(self._url)
        host, port = str(address.hostname), address.port or 80
        served = self._served_name(Client(port, host=host))
        weights = starter.engine.fetch_model(case, self.progress).absolute()
        # A name that is not one of ours may be any path.
        scratch = scratch_of(served) if re.fullmatch(r"npu-matrix-\w+", served) else self.folder / "no-probe"
        site = LaunchContext((), port, served, str(weights), scratch)
        log = self.folder / "server.log"
        begin_log(log, json.dumps({"url": self._url}))
        log.write_text(f"npu-matrix: the server at {self._url} keeps its log where it was started.\n")
        server = AttachedServer(case, starter, site, host, log, self._may_control)
        self.services[name] = self.servers[name] = server
        return server

    def _served_name(self, client: Client) -> str:
        try:
            return str(client.request("GET", "/v1/models", timeout=_ANSWER_SECONDS)["data"][0]["id"])
        except (OSError, RequestFailed, LookupError, TypeError, ValueError) as error:
            raise HarnessError(f"No vLLM server answers at {self._url}/v1/models: {error}") from None
        finally:
            client.hang_up()
