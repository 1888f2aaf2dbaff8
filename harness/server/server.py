"""A running server, as checks see it."""

import contextlib
import json
import re
import threading
import time
import uuid
from collections.abc import Hashable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

from harness.backends.base import Backend, Evidence, Progress, Site
from harness.errors import HarnessError
from harness.files import write_atomically
from harness.matrix.case import Case
from harness.secrets import hide
from harness.server.blame import Ending, find_cause
from harness.server.client import Client
from harness.server.errors import RequestFailed, ServerFault
from harness.server.tree import ProcessTree
from harness.server.watchdog import LogTail, Watchdog, collect_stacks, is_stopped
from harness.terminal import printable
from harness.triage.reader import triage_answer

_LONGEST_SECONDS = 3600  # for a start or a request, however busy the server looks
_LOADING_PATIENCE = 4  # times the stall limit, for work that yields no tokens: starting, sleeping, reloading
_LOOK_SECONDS = 0.5
_PEEK_SECONDS = 2.0
_LAST_WORDS_SECONDS = 2.0  # for a dead engine's traceback to reach the log
_REPORT_SECONDS = 10.0
_GATHER_SECONDS = 5.0  # for the files of workers on other hosts
# vLLM's own, and the external launcher's.
_WORK_COUNTS = re.compile(r"^(?:vllm:prompt_tokens|vllm:generation_tokens|npu_matrix:steps)_total\b.*$", re.M)


class Server:
    """Any thread may send requests. A server that dies or freezes is taken down, and they raise at once."""

    def __init__(self, case: Case, backend: Backend, site: Site, tree: ProcessTree, stall: float) -> None:
        self.case = case
        self.backend = backend
        self.url = f"http://127.0.0.1:{site.port}"
        self.name = site.served_name
        self.model_path = Path(site.model_path)
        self.site = site
        self.tree = tree
        self.log = Path(tree.order.log)
        self.folder = self.log.parent
        self.workers: list[Evidence] = []
        self.fault: ServerFault | None = None
        self._client = Client(site.port, tree.order.secrets)
        self._stall = stall
        self._watchdog = Watchdog()
        self._patience: list[float] = []  # one entry for each wait under way
        self._tail = LogTail(self.log)
        self._served_from: int | None = None  # the log's size when the server became ready
        self.ending: Ending | None = None
        self._ending = threading.RLock()
        threading.Thread(target=self._watch, daemon=True).start()

    def get(self, path: str) -> Any:
        return self._request("GET", path, None, None)

    def post(self, path: str, body: object = None, *, rank: int | None = None) -> Any:
        """Decoded JSON, or else text. ``rank`` pins the request to a DP rank."""
        return self._request("POST", path, body, rank)

    def rpc(self, method: str, *args: str) -> list[Any]:
        """Calls a method of every worker. vLLM hands back the results of DP rank 0's workers only."""
        answer = self.post("/collective_rpc", {"method": method, "args": args})
        return list(answer["results"]) if answer else []

    def gather(self, method: str, *args: str) -> list[dict[str, Any]]:
        """Calls a method of every worker on every DP rank. Each result gains "dp_rank" and "rank"."""
        call = uuid.uuid4().hex
        self.rpc("npu_matrix_gather", call, method, *args)
        deadline = time.monotonic() + _GATHER_SECONDS
        while len(files := list(self.site.scratch.glob(f"evidence/{call}-*.json"))) < self.case.cards:
            if time.monotonic() > deadline:
                break  # a missing worker is for the caller to judge
            time.sleep(0.05)
        self.raise_if_gone()
        answers = sorted((json.loads(file.read_bytes()) for file in files), key=itemgetter("dp_rank", "rank"))
        for answer in answers:
            if "raised" in answer:
                who = f"DP rank {answer['dp_rank']}, worker {answer['rank']}"
                raise HarnessError(f"{method} failed on {who}:\n{answer['raised']}")
        return answers

    def evidence(self) -> list[Evidence]:
        """A fresh report from each worker; see `npu_matrix_engine.probe`."""
        self.workers = self.gather("npu_matrix_report")
        return self.workers

    @contextlib.contextmanager
    def watched(self, patience: float = 1) -> Iterator[None]:
        """Within it the server owes progress. Wrap requests that go to `url` by other means in it."""
        self.raise_if_gone()
        self._patience.append(patience)
        try:
            yield
        finally:
            self._patience.remove(patience)
            self._watchdog.reset()

    def raise_if_gone(self) -> None:
        if self.tree.ended.is_set():
            self._fail_as_ended()
        with self._ending:
            if self.fault:
                raise self.fault.with_traceback(None)

    def wait_until_ready(self, progress: Progress) -> None:
        """Ready is a token generated under this launch's own model name, which no other server knows."""
        began = reported = time.monotonic()
        with self.watched(_LOADING_PATIENCE):
            while self._client.peek("/health", _PEEK_SECONDS) is None:
                self.tree.ended.wait(0.05)
                now = time.monotonic()
                if now > began + _LONGEST_SECONDS:
                    self.fail(Ending(f"was not ready after {_LONGEST_SECONDS} s", frozen=True))
                self.raise_if_gone()
                if now > reported + _REPORT_SECONDS:
                    reported = now
                    said = printable(self._tail.last_line[:160])
                    progress(f"starting for {now - began:.0f} s: {said or 'importing the engine'}")
            try:
                answer = self.post("/v1/completions", {"model": self.name, "prompt": "Hi", "max_tokens": 1})
                if not answer["usage"]["completion_tokens"]:
                    self.fail(Ending("generated no token for its first request"))
            except RequestFailed as refusal:
                self.fail(
                    Ending(f"failed its first request: {refusal}", reported=triage_answer(refusal.body))
                )
        self.raise_if_gone()
        self._served_from = self.log.stat().st_size

    def stop(self) -> None:
        """Returns once every process, socket, temporary file and shared segment of the server is gone."""
        with self._ending:
            self.fault = self.fault or ServerFault("The server has been stopped.")
            gone = self._take_down()
        if not gone:
            raise HarnessError(
                f"Processes of the server (pid {self.tree.pid}) outlived SIGKILL, as when a driver hangs. "
                "Its cards stay leased until they end."
            )

    def _request(self, method: str, path: str, body: object, rank: int | None) -> Any:
        with self.watched(1 if path.startswith("/v1/") else _LOADING_PATIENCE):
            try:
                return self._client.request(method, path, body, rank=rank, timeout=_LONGEST_SECONDS)
            except RequestFailed as failure:
                if failure.status < 500 or self._client.peek("/health", self._stall) is not None:
                    raise
                ending = Ending(f"lost its engine: {failure}", reported=triage_answer(failure.body))
            except OSError as error:
                ending = Ending(f"gave no answer to {path}: {error!r}")
        self.tree.ended.wait(_PEEK_SECONDS)  # an exit status says more
        raise self._fail_as_ended() if self.tree.ended.is_set() else self.fail(ending)

    def _fail_as_ended(self) -> ServerFault:
        return self.fail(Ending(self.tree.how_it_ended(), from_outside=self.tree.was_killed()))

    def _watch(self) -> None:
        while not self.tree.ended.wait(_LOOK_SECONDS):
            self._tail.read()
            patience = max(self._patience, default=0)
            if self._tail.died_at is not None:
                if time.monotonic() > self._tail.died_at + _LAST_WORDS_SECONDS:
                    self.fail(Ending("logged a fatal error"))
            elif not patience:
                self._watchdog.reset()
            elif self._watchdog.still_for > _LOOK_SECONDS:
                signs = self._signs_of_life()
                # With its statistics turned off, a long answer looks just like a freeze.
                limit = _LONGEST_SECONDS if signs == () else patience * self._stall
                if verdict := self._watchdog.verdict(signs, self.tree.processes(), limit):
                    stopped = any(map(is_stopped, self.tree.processes()))
                    self.fail(Ending(verdict, frozen=True, from_outside=stopped))
        self._fail_as_ended()

    def _signs_of_life(self) -> Hashable:
        if self._served_from is None:
            return self._tail.lines_of_progress
        # Not the log: a frozen server goes on writing statistics to it.
        metrics = self._client.peek("/metrics", _PEEK_SECONDS)
        return None if metrics is None else tuple(_WORK_COUNTS.findall(metrics))

    def fail(self, ending: Ending) -> ServerFault:
        """Take the server down, and return the fault that every later request raises."""
        with self._ending:
            if self.fault:
                return self.fault
            self.ending = ending
            self._client.hang_up()  # or one could still succeed, since taking stacks wakes a stopped worker
            if self._served_from is None:
                lines = [f"The server {ending.what} before it was ready."]
            else:
                lines = [f"The server {ending.what}."]
            cause = None
            with contextlib.suppress(OSError, HarnessError):  # the disk may be full, or the log gone
                # Now, before the errors of a shutdown follow the real one.
                cause = find_cause(ending, self.log, self._served_from)
                if cause.line:
                    lines += [f"Cause ({cause.kind}): {cause.title}", f"  line {cause.line}: {cause.text}"]
                    lines += [cause.remedy]
                elif cause.text:
                    lines += [f"Cause ({cause.kind}): {cause.title}", cause.remedy]
                if ending.frozen and (stacks := collect_stacks(self.tree.processes(), self.log)):
                    write_atomically(self.folder / "stacks.txt", stacks)
                    lines += [f"Stacks: {self.folder / 'stacks.txt'}"]
            message = hide(self.tree.order.secrets, "\n".join([*lines, f"Log: {self.log}"]))
            self.fault = ServerFault(printable(message), cause)
            self._take_down()
            return self.fault

    def _take_down(self) -> bool:
        self._client.hang_up()
        return self.tree.stop()
