"""A running server, as checks see it."""

import json
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from operator import itemgetter
from pathlib import Path
from typing import Any

from harness.diagnose.triage import triage_answer
from harness.engines.engine import Engine
from harness.engines.evidence import Evidence, Limits, worker_name
from harness.engines.launch import LaunchContext
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.services.blame import Ending
from harness.services.client import Client
from harness.services.endpoint import CAPABILITIES, Endpoint, missing_capabilities
from harness.services.errors import RequestFailed, ServerFault
from harness.services.process import ServerProcess
from harness.services.tree import ProcessTree
from harness.services.watchdog import LOADING_FACTOR, LONGEST_SECONDS, PEEK_SECONDS, LogTail, Watcher
from harness.terminal import Progress, printable

_REPORT_SECONDS = 10.0
_GATHER_SECONDS = 5.0  # for the files of workers on other hosts


class Server(Endpoint):
    """The endpoint of one case, with what is special to vLLM: its first token, and calls to its workers."""

    def __init__(
        self, case: Case, engine: Engine, site: LaunchContext, tree: ProcessTree, stall: float, host: str = ""
    ) -> None:
        client = Client(site.port, tree.spec.secrets, host or site.address)
        process = self._new_process(tree, client.hang_up)
        super().__init__(client, process, Watcher(process, client, stall))
        self.case = case
        self.engine = engine
        self.name = site.served_name
        self.model_path = Path(site.model_path)
        self.site = site
        self.tree = tree
        self.log = process.log
        self.folder = self.log.parent
        self.workers: list[Evidence] = []

    @property
    def capabilities(self) -> set[str]:
        """Return what this endpoint can do, in the words of a check's `needs`."""
        return set(CAPABILITIES).difference(missing_capabilities(self.case))

    @property
    def fault(self) -> ServerFault | None:
        return self._process.fault

    @property
    def ending(self) -> Ending | None:
        return self._process.ending

    @property
    def process(self) -> ServerProcess:
        return self._process

    @property
    def tail(self) -> LogTail:
        return self._watcher.tail

    @property
    def parts(self) -> Mapping[str, "Server"]:
        """Return each `vllm serve` behind this endpoint by name: a pair's servers, or else this one."""
        return {"main": self}

    @property
    def routes(self) -> dict[str, dict[str, Any]]:
        """Return request options that choose a pair's prefiller and decoder. One server has none."""
        return {}

    @property
    def limits(self) -> Limits:
        """Return the sizes that requests must fit."""
        return (self.workers or self.read_evidence())[0].limits

    @property
    def has_experts(self) -> bool:
        return any(worker.experts for worker in self.workers or self.read_evidence())

    def is_healthy(self) -> bool:
        return self._client.peek("/health", PEEK_SECONDS) is not None

    def read_log(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def rpc(self, method: str, *args: str) -> list[Any]:
        """Call a method of every worker. vLLM hands back the results of DP rank 0's workers only."""
        answer = self.post("/collective_rpc", {"method": method, "args": args})
        return list(answer["results"]) if answer else []

    def gather(self, method: str, *args: str) -> list[dict[str, Any]]:
        """Call a method of every worker on every DP rank. Each result gains "dp_rank" and "rank"."""
        call = uuid.uuid4().hex
        self.rpc("npu_matrix_gather", call, method, *args)
        part, workers = self.site.part, self.case.cards
        if part and part.dp_rank is not None:
            workers = self.case.parallel.cards_per_rank
        deadline = time.monotonic() + _GATHER_SECONDS
        while len(files := list(self.site.scratch.glob(f"evidence/{call}-*.json"))) < workers:
            if time.monotonic() > deadline:
                break  # a missing worker is for the caller to judge
            time.sleep(0.05)
        self.raise_if_gone()
        answers = sorted((json.loads(file.read_bytes()) for file in files), key=itemgetter("dp_rank", "rank"))
        for answer in answers:
            if part:
                answer["server"] = part.name
            if "raised" in answer:
                raise HarnessError(f"{method} failed on {worker_name(answer)}:\n{answer['raised']}")
        return answers

    def read_evidence(self) -> list[Evidence]:
        """Return a fresh report from each worker, and keep them as `workers`."""
        self.workers = [Evidence.parse(report) for report in self.gather("npu_matrix_report")]
        return self.workers

    def read_groups(self) -> list[tuple[str, Case, list[Evidence]]]:
        """Return fresh reports for each prefiller and decoder, with its name and case. Else all as one."""
        return [("server", self.case, self.read_evidence())]

    def evidence(self) -> list[dict[str, Any]]:
        """Return a fresh report from each worker, as the record shows it."""
        return [worker.as_dict() for worker in self.read_evidence()]

    def wait_until_ready(self, progress: Progress) -> None:
        """Wait for a token generated under this launch's own model name, which no other server knows."""
        with self.watched(LOADING_FACTOR):
            self._wait_for_health(progress)
            self._send_first_requests()
        self.raise_if_gone()
        self._process.mark_ready()

    def forget_errors(self) -> None:
        """Keep a later fault from being blamed on errors that it has survived, such as refused requests."""
        if self.is_healthy():
            self._process.mark_ready()

    def watched(self, factor: float = 1) -> AbstractContextManager[None]:
        """Fail if the server stalls inside this block. It is for requests sent to `url` directly."""
        return self._watcher.watched(factor)

    def raise_if_gone(self) -> None:
        self._process.raise_if_gone()

    def fail(self, ending: Ending) -> ServerFault:
        """Take the server down, and return the fault that every later request raises."""
        return self._process.fail(ending)

    def stop(self) -> None:
        """Return once nothing of the server is left."""
        self._process.stop()

    def _new_process(self, tree: ProcessTree, hang_up: Callable[[], None]) -> ServerProcess:
        return ServerProcess(tree, hang_up)

    def _send_first_requests(self) -> None:
        self._require_token({"prompt": "Hi", "max_tokens": 1})

    def _require_token(self, request: dict[str, Any]) -> None:
        try:
            answer = self.post("/v1/completions", {"model": self.name, **request})
        except RequestFailed as refusal:
            refusal.notes.clear()  # the fault gives the cause itself
            what = f"failed its first request: {refusal}"
            raise self.fail(Ending(what, reported=triage_answer(refusal.body))) from None
        if not answer["usage"]["completion_tokens"]:
            raise self.fail(Ending("generated no token for its first request"))

    def _last_words(self) -> str:
        return self.tail.last_line or "importing the engine"

    def _wait_for_health(self, progress: Progress) -> None:
        began = reported = time.monotonic()
        while not self.is_healthy():
            self.tree.ended.wait(0.05)
            now = time.monotonic()
            if now > began + LONGEST_SECONDS:
                self.fail(Ending(f"was not ready after {LONGEST_SECONDS} s", frozen=True))
            self.raise_if_gone()
            if now > reported + _REPORT_SECONDS:
                reported = now
                progress(f"starting for {now - began:.0f} s: {printable(self._last_words()[:160])}")
