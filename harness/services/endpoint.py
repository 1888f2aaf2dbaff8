"""What checks see of a deployment: what it can do, and requests that are watched while they wait."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from harness.diagnose.triage import triage_answer
from harness.matrix.case import Case
from harness.services.blame import Ending, describe
from harness.services.client import Client
from harness.services.errors import EngineFailed, RequestFailed, ServerFault
from harness.services.process import ServerProcess
from harness.services.watchdog import LOADING_FACTOR, LONGEST_SECONDS, Watcher

_EXIT_SECONDS = 2.0  # for a server that has stopped answering to exit
_LOG_SECONDS = 0.5  # for the traceback behind an HTTP error to reach the log

# What a check may name in `needs`. To add one, name it here and say in `missing_capabilities` who lacks it.
CAPABILITIES = (
    "api_server",
    "chat",
    "logprobs",
    "metrics",
    "prompt_logprobs",
    "rank_prompt_logprobs",
    "sleep",
    "speculation",
    "streaming",
    "structured_output",
)


def missing_capabilities(case: Case) -> dict[str, str]:
    """Return what the case's endpoint cannot do, each with the reason. It is known before any launch."""
    missing = {}
    if case.launcher == "external":
        missing["api_server"] = "the external launcher answers HTTP with the harness's own code"
        missing["metrics"] = "the external launcher keeps none of vLLM's statistics"
        missing["streaming"] = "the external launcher does not stream"
    if case.serve.get("disable-log-stats"):
        missing["metrics"] = "`disable-log-stats` turns vLLM's statistics off"
    if not case.sleep:
        missing["sleep"] = "the case has no sleep level"
    if not any(option.startswith("spec") and value for option, value in case.serve.items()):
        missing["speculation"] = "the case has no `speculative-config`"
    # Its scheduler.py in vllm-ascend 0.11 makes no grammar mask, and dies on a request that waits for one.
    if (case.additional_config.get("ascend_scheduler_config") or {}).get("enabled"):
        missing["structured_output"] = "the Ascend scheduler of vllm-ascend 0.11 has none"
    if case.roles:
        missing["rank_prompt_logprobs"] = "a prefiller gives them, whichever DP rank of the decoder is asked"
    if _splits_lm_head(case.roles.get("prefill", case)):
        missing["prompt_logprobs"] = "vllm-ascend gives none with `lmhead_tensor_parallel_size`"
    if reason := _why_no_logprobs(case):
        missing["logprobs"] = missing["prompt_logprobs"] = reason
    return missing


def _splits_lm_head(case: Case) -> bool:
    # vllm-ascend 0.11 reads the key at the top level. The limit is in 0.35's Fine_grained_TP.md.
    sections = (case.additional_config, case.additional_config.get("finegrained_tp_config") or {})
    return any(section.get("lmhead_tensor_parallel_size") for section in sections)


def _why_no_logprobs(case: Case) -> str:
    if case.additional_config.get("enable_reduce_sample"):  # by the release notes of vllm-ascend 0.23
        return "with `enable_reduce_sample` they cover only one worker's part of the vocabulary"
    if case.serve.get("logprobs-mode") in ("raw_logits", "processed_logits", "processed_logprobs"):
        return "`logprobs-mode` asks for other values than the model's own logprobs"
    if str(case.serve.get("max-logprobs")) == "0":
        return "`max-logprobs` is 0"
    return ""


class Endpoint:
    """Any thread may send requests. If the server dies or freezes, they raise `ServerFault` at once."""

    def __init__(self, client: Client, process: ServerProcess, watcher: Watcher) -> None:
        self.url = client.url
        self._client = client
        self._process = process
        self._watcher = watcher

    def get(self, path: str) -> Any:
        """Return decoded JSON, or else text."""
        with self._answering(path):
            return self._client.request("GET", path, timeout=LONGEST_SECONDS)

    def post(self, path: str, body: object = None, *, rank: int | None = None) -> Any:
        """Return decoded JSON, or else text. ``rank`` pins the request to a DP rank."""
        with self._answering(path):
            return self._client.request("POST", path, body, rank=rank, timeout=LONGEST_SECONDS)

    def stream(self, path: str, body: object, *, rank: int | None = None) -> Iterator[str]:
        """Yield the data of each server-sent event as it comes: JSON text, and at last "[DONE]"."""
        with self._answering(path):
            for event in self._client.stream(path, body, rank=rank, timeout=LONGEST_SECONDS):
                # The status was sent before the engine died, so only an event can say so.
                if event.startswith('{"error"') and not self._is_healthy():
                    raise self._lost(Ending("lost its engine in a stream", reported=triage_answer(event)))
                yield event

    @contextlib.contextmanager
    def abandon(self, path: str, body: object, *, rank: int | None = None) -> Iterator[None]:
        """Send a request and read no answer. The end of the block hangs up, as a client that leaves does."""
        with self._answering(path):
            connection = self._client.send_unread(path, body, rank=rank, timeout=LONGEST_SECONDS)
        with contextlib.closing(connection):
            yield

    @contextlib.contextmanager
    def _answering(self, path: str) -> Iterator[None]:
        factor = LOADING_FACTOR
        if path.startswith("/v1/"):
            factor = 1
        with self._watcher.watched(factor):
            try:
                yield
            except RequestFailed as failure:
                if failure.status < 500:
                    raise
                raise self._explain(failure) from None
            except (OSError, json.JSONDecodeError) as error:  # no answer, or one that broke off
                raise self._lost(Ending(f"gave no answer to {path}: {error}")) from None

    def _explain(self, failure: RequestFailed) -> RequestFailed | ServerFault:
        """Return what to raise for a status of 500 or more, whose text seldom says why."""
        ending = Ending(f"lost its engine: {failure}", reported=triage_answer(failure.body))
        if not self._is_healthy():
            return self._lost(ending)
        self._process.tree.ended.wait(_LOG_SECONDS)
        cause = self._process.find_cause(ending)
        # A method that we call on the workers may be our own, so its exception proves nothing of the engine.
        if cause and cause.kind == "product" and failure.path != "/collective_rpc":
            failure = EngineFailed(failure.path, failure.status, failure.body)
        failure.notes += describe(cause)
        return failure

    def _is_healthy(self) -> bool:
        return self._client.peek("/health", self._watcher.stall) is not None

    def _lost(self, ending: Ending) -> ServerFault:
        if self._process.tree.ended.wait(_EXIT_SECONDS):  # an exit status says more
            return self._process.fail_as_ended(ending.reported)
        return self._process.fail(ending)
