"""Checks on requests that are interrupted: abandoned by their client, preempted, or paused."""

import math
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from harness.checks.client import MAX_PROMPT_LOGPROBS
from harness.checks.logprobs import LogprobComparator
from harness.checks.sampling import most_top_logprobs, repetitive_prompt, require_allowed_tokens
from harness.checks.traffic import Reply, Streams, ValidRequest, answers_of, send_all
from harness.checks.workloads import Workloads
from harness.errors import require
from harness.services.completions import COMPLETIONS, Json
from harness.services.errors import RequestFailed
from harness.services.metrics import Metrics

_LENGTH = 10
_LONGER = 6  # times, for another try if the requests had ended before they could be interrupted
_PROMPT = 6
_ABANDONED_TOKENS = 1024
_MOST_QUEUED = 512
_ARRIVAL_SECONDS = 60  # for requests to show in the statistics
_SETTLING_SECONDS = 5  # for the statistics to show freed blocks
_POLL_SECONDS = 0.01
_PAUSE_SECONDS = 0.3

_MOST_FILLED = 4096  # tokens of a KV cache that a check fills
_FILLERS = 8

# State that the engine keeps for a request, and must move or rebuild with it.
_STATEFUL: dict[str, Json] = {
    "greedy": {},
    "a penalty": {"frequency_penalty": -2},
    "a seed": {"temperature": 1, "top_k": 3, "seed": 11},
    "another penalty": {"presence_penalty": 2},
}


@dataclass(frozen=True)
class _Abandoned:
    """A request whose client will hang up."""

    name: str
    body: Json
    sequences: int


def check_aborts(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check that requests whose clients hang up stop, give their blocks back, and harm no neighbour."""
    before, _ = _settle(workloads)
    if _active(before):
        oracle.not_judged.append("aborts (the server is busy with other clients)")
        return
    stream, whole, queue = abandoned = _abandoned_requests(workloads)
    with _hanging_up(workloads, oracle, [stream, whole]):
        neighbours = Streams(workloads.client, _streams(workloads, _LENGTH // 2))
        if workloads.limits.max_num_seqs >= stream.sequences + whole.sequences + len(_STATEFUL):
            neighbours.wait_for_tokens(1)
    replies = neighbours.replies()
    with _hanging_up(workloads, oracle, [queue]):
        pass
    after, probes = _settle(workloads, _usage(before))

    completed = _finished(after) - _finished(before) - len(replies) - probes
    oracle.measured["KV cache in use before and after"] = [_usage(before), _usage(after)]
    oracle.measured["abandoned requests that ran to their end"] = completed
    require(
        _usage(after) <= _usage(before),
        f"After clients hung up, an idle server holds {_usage(after):.2%} of its KV cache, and it held "
        f"{_usage(before):.2%} before. Aborted requests do not give their blocks back.",
    )
    _require_unharmed(workloads, oracle, replies, "beside aborted requests")
    if completed > 0:  # they may only have been too quick
        for request in abandoned:
            _require_abort_stops_work(workloads, oracle, request)


def _abandoned_requests(workloads: Workloads) -> list[_Abandoned]:
    limits, prompt = workloads.limits, workloads.excerpt(0, _PROMPT)
    # It is read in chunks, and more prompts follow than fit a batch. So some are aborted while they wait.
    long = workloads.excerpt(1, min(2 * limits.max_num_batched_tokens, limits.max_model_len // 4))
    prompts = [long, *[prompt] * min(limits.max_num_seqs, _MOST_QUEUED)]
    options = {"max_tokens": min(limits.max_model_len - len(long), _ABANDONED_TOKENS)}
    body = ValidRequest("", prompt, options).body(workloads.server.name)
    return [
        _Abandoned("a stream of two choices", body | {"stream": True, "temperature": 1, "n": 2}, 2),
        _Abandoned("a whole answer", body, 1),
        _Abandoned("a list of prompts", body | {"stream": True, "prompt": prompts}, len(prompts)),
    ]


@contextmanager
def _hanging_up(
    workloads: Workloads, oracle: LogprobComparator, requests: Sequence[_Abandoned]
) -> Iterator[Metrics]:
    """Yield the statistics once the engine has the requests, and hang up on them when the block ends."""
    client, sequences = workloads.client, sum(request.sequences for request in requests)
    before = now = client.metrics()
    deadline = time.monotonic() + _ARRIVAL_SECONDS
    with ExitStack() as hang_ups:
        for request in requests:
            hang_ups.enter_context(
                workloads.server.abandon(COMPLETIONS, request.body, rank=workloads.ranks[0])
            )
        while _active(now) + _finished(now) - _finished(before) < sequences:
            if time.monotonic() > deadline:
                oracle.not_judged.append(f"aborts ({requests[0].name} never showed in /metrics)")
                break
            time.sleep(_POLL_SECONDS)
            now = client.metrics()
        yield now


def _require_abort_stops_work(workloads: Workloads, oracle: LogprobComparator, request: _Abandoned) -> None:
    before, _ = _settle(workloads)
    with _hanging_up(workloads, oracle, [request]) as then:
        generated = (_generated(then) - _generated(before)) / request.sequences
    after, probes = _settle(workloads)
    if generated > request.body["max_tokens"] / 4 or _finished(then) > _finished(before):
        oracle.not_judged.append(f"aborts ({request.name} ends before a client can hang up)")
        return
    require(
        _finished(after) - _finished(before) == probes,
        f"The client of {request.name} hung up after {generated:.0f} tokens, and the server generated the "
        "rest for nobody. Suspect how a disconnect reaches the engine as an abort.",
    )


def check_preemption(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Force preemptions, by a full KV cache where it is small and by vLLM's own switch, and check answers."""
    forced = {"by a full KV cache": _preempt_by_filling(workloads, oracle)}
    # With a KV connector, vLLM raises if a transfer holds blocks at that moment.
    case = workloads.server.case
    if not (case.roles or case.serve.get("kv-transfer-config")):
        forced["by a reset"] = _preempt_by_reset(workloads, oracle, _LENGTH)
        if not any(forced.values()) and _can_reset_running(workloads):
            forced["by a reset"] = _preempt_by_reset(workloads, oracle, _LONGER * _LENGTH)
    oracle.measured["preemptions"] = forced
    if not any(forced.values()):
        oracle.not_judged.append("preemption (this server needs a small `num-gpu-blocks-override` for it)")


def _preempt_by_reset(workloads: Workloads, oracle: LogprobComparator, length: int) -> float:
    before, _ = _settle(workloads)
    streams = Streams(workloads.client, _streams(workloads, length))
    streams.wait_for_tokens(3)
    # It preempts every running request. vLLM 0.11 ignores the parameter, and then resets nothing.
    workloads.server.post("/reset_prefix_cache?reset_running_requests=true")
    return _judge_preempted(workloads, oracle, streams.replies(), before)


def _can_reset_running(workloads: Workloads) -> bool:
    """Return whether the server knows the parameter, which it shows by refusing a senseless value."""
    return _status(workloads, "/reset_prefix_cache?reset_running_requests=perhaps") in (400, 422)


def _preempt_by_filling(workloads: Workloads, oracle: LogprobComparator) -> float:
    """Send prompts that fill the cache to just below the ends of their blocks, so that answers cannot fit."""
    limits = workloads.limits
    before, _ = _settle(workloads)
    blocks = int(before.cache_setting("num_gpu_blocks") or 0)
    if not 0 < blocks * limits.block_size <= _MOST_FILLED:
        return 0
    # The first answers must still run when the last prompt has been read.
    length = _LENGTH + blocks * limits.block_size // limits.max_num_batched_tokens
    if "speculation" in workloads.server.capabilities:
        length *= 3
    most_blocks = (min(limits.max_model_len, MAX_PROMPT_LOGPROBS) - length) // limits.block_size
    each = min(math.ceil(blocks / min(_FILLERS, limits.max_num_seqs)), most_blocks)
    if each < 1 or blocks > each * limits.max_num_seqs:
        return 0
    kinds = _streams(workloads, length)
    requests = []
    for number in range(math.ceil(blocks / each)):
        kind = kinds[number % len(kinds)]
        prompt = workloads.excerpt(0, each * limits.block_size - length // 2 % limits.block_size - number % 3)
        options = {**kind.options, "cache_salt": uuid.uuid4().hex}  # so that they share no block
        requests.append(replace(kind, prompt=prompt, options=options))
    return _judge_preempted(workloads, oracle, send_all(workloads.client, requests), before)


def _judge_preempted(
    workloads: Workloads, oracle: LogprobComparator, replies: Sequence[Reply], before: Metrics
) -> float:
    """Check the answers, and return how many preemptions the server counted."""
    after, _ = _settle(workloads, _usage(before))
    count = after.since(before, "vllm:num_preemptions_total")
    _require_unharmed(workloads, oracle, replies, "after preemption" if count else "that could be preempted")
    require(
        _usage(after) <= _usage(before),
        f"After {count:.0f} preemptions, an idle server holds {_usage(after):.2%} of its KV cache, and it "
        f"held {_usage(before):.2%} before. Blocks are not given back.",
    )
    return count


def check_pause(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check /pause in each mode with requests in flight, as an RL framework calls it to update weights."""
    server = workloads.server
    if _status(workloads, "/pause?mode=perhaps") not in (400, 422):
        _status(workloads, "/resume")  # a release that knows no modes has paused
        oracle.not_judged.append("pause and resume (this release has no /pause with modes)")
        return
    for mode in ("keep", "wait", "abort"):
        requests = _streams(workloads, _LONGER * _LENGTH)
        streams = Streams(workloads.client, requests, may_abort=mode == "abort")
        streams.wait_for_tokens(2)
        try:
            server.post(f"/pause?mode={mode}")
            require(server.get("/is_paused")["is_paused"], "/pause succeeded, yet /is_paused says false.")
            late = Streams(workloads.client, _streams(workloads, 2)[:1])
            time.sleep(_PAUSE_SECONDS)
            require(not late.received, f"A request was answered during a pause in mode {mode}.")
            oracle.measured[f"tokens before a pause in mode {mode}"] = streams.received
        finally:
            server.post("/resume")
        replies = streams.replies() + late.replies()
        if mode == "abort":  # what was sent before the abort must still be right
            replies = [_as_far_as_it_got(reply) for reply in replies if reply.answers[0].tokens]
        _require_unharmed(workloads, oracle, replies, f"across a pause in mode {mode}")


def _as_far_as_it_got(reply: Reply) -> Reply:
    [answer] = reply.answers
    if answer.finish_reason != "abort":
        return reply
    options = {**reply.request.options, "max_tokens": len(answer.tokens)}
    return Reply(replace(reply.request, options=options), [answer])


def _streams(workloads: Workloads, length: int) -> list[ValidRequest]:
    """Return as many stateful streams as run at once."""
    length = min(length, workloads.limits.max_model_len // 2)
    requests = []
    for number, (name, own) in enumerate(_STATEFUL.items()):
        options = {**own, "max_tokens": length, "stream": True}
        if "logprobs" in workloads.server.capabilities:
            options["logprobs"] = most_top_logprobs(workloads) if "penalty" in name else 1
        prompt = repetitive_prompt(workloads)[: -1 - number]
        requests.append(ValidRequest(name, prompt, options, workloads.ranks[0]))
    return requests[: workloads.limits.max_num_seqs]


def _require_unharmed(
    workloads: Workloads, oracle: LogprobComparator, replies: Sequence[Reply], circumstance: str
) -> None:
    advice = "If answers under load are right, suspect how the batch, its blocks and its tokens are rebuilt."
    oracle.require_consistent(workloads.client, answers_of(replies), f"answers {circumstance}", advice)
    if "logprobs" in workloads.server.capabilities:
        require_allowed_tokens(replies, circumstance)


def _status(workloads: Workloads, path: str) -> int:
    try:
        workloads.server.post(path)
    except RequestFailed as refusal:
        return refusal.status
    return 200


def _settle(workloads: Workloads, usage: float = math.inf) -> tuple[Metrics, int]:
    """Return the statistics once the server is idle and back at ``usage``, and how many probes that took.

    vLLM updates its gauges only when a step ends, so each probe is a request for one token.
    """
    probes = 0
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:
        now = workloads.client.metrics()
        if _active(now) and probes <= 2 * _ABANDONED_TOKENS:  # each probe takes a step, so they end by then
            deadline = time.monotonic() + _SETTLING_SECONDS
        elif _usage(now) <= usage or time.monotonic() > deadline:
            return now, probes
        for rank in workloads.ranks:
            workloads.client.generate([workloads.excerpt(0, 2)], 1, rank)
            probes += 1


def _active(metrics: Metrics) -> float:
    return metrics.total("vllm:num_requests_running") + metrics.total("vllm:num_requests_waiting")


def _finished(metrics: Metrics) -> float:
    return metrics.total("vllm:request_success_total", 'finished_reason="length"')


def _generated(metrics: Metrics) -> float:
    return metrics.total("vllm:generation_tokens_total")


def _usage(metrics: Metrics) -> float:
    return metrics.total("vllm:kv_cache_usage_perc")
