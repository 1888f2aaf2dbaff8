"""Counts the work that a server does for one fixed queue of requests. A busy host does not change it."""

import hashlib
import math
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from harness.checks.client import Tokens
from harness.checks.workloads import Workloads
from harness.documents import Schema
from harness.services.completions import complete_batch
from harness.services.errors import RequestFailed
from harness.services.server import Server
from harness.speed.measurement import Measurement, Metric, Source

WORKLOAD = "fixed queue"

_COUNTERS: dict[Metric, str] = {
    "steps": "vllm:iteration_tokens_total_count",
    "preemptions": "vllm:num_preemptions_total",
    "prefix cache hits": "vllm:prefix_cache_hits_total",
    "accepted draft tokens": "vllm:spec_decode_num_accepted_tokens_total",
}
_MOST_PROMPTS = 36
_OUTPUT_TOKENS = 24
_SHARED_BLOCKS = 2  # EAGLE and MTP drop the last block that matched
# A paused vLLM does not say what it has queued, so each repeat gives the requests longer to arrive.
_QUEUE_SECONDS = (0.25, 0.5, 1.0)
_UNQUEUED_SLACK = 0.1  # requests that arrive during a step wait for the next one


class Counts(Schema):
    """What one launch counted. A speed baseline keeps it."""

    prompts: str  # a hash; they follow the server's limits
    queued: bool  # the engine was paused until all requests had arrived
    repeats: dict[Metric, list[int]]
    kv_cache_tokens: int | None = None

    def by_metric(self) -> Mapping[Metric, list[int]]:
        if self.kv_cache_tokens is None:
            return self.repeats
        return {**self.repeats, "KV cache capacity": [self.kv_cache_tokens]}

    def unmatched(self, other: "Counts") -> list[str]:
        """Return a phrase for each counter that only one of the two servers reports."""
        metrics = self.by_metric().keys() ^ other.by_metric().keys()
        if not self.repeats:
            return ["counters: the server reports none"]
        return [f"{metric}: only one side reports it" for metric in sorted(metrics)]


def count_work(workloads: Workloads, prompts: Sequence[Tokens]) -> Counts:
    """Return the counters' rise in each of a few repeats. Counters that the server lacks are left out."""
    server = workloads.server
    repeats: dict[Metric, list[int]] = {}
    queued = False
    for seconds in _QUEUE_SECONDS:
        before = _read_counters(workloads)
        # The salt keeps one repeat from finding the blocks of another in the prefix cache.
        options = {"max_tokens": _OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
        salted = {**options, "cache_salt": uuid.uuid4().hex}
        queued = _pause(server)
        pool = ThreadPoolExecutor(1)
        answer = pool.submit(complete_batch, server, prompts, salted, workloads.ranks[0])
        pool.shutdown(wait=False)
        if queued:
            time.sleep(seconds)
            server.post("/resume")
        answer.result()
        for metric, total in _read_counters(workloads).items():
            repeats.setdefault(metric, []).append(total - before.get(metric, 0))
    # Where requests reach their engine at any time, or any engine, its batches never repeat.
    if server.case.roles or (server.case.parallel.dp > 1 and not workloads.pinned):
        repeats.pop("steps", None)
        repeats.pop("preemptions", None)
    digest = hashlib.sha256(repr(list(prompts)).encode()).hexdigest()[:12]
    return Counts(prompts=digest, queued=queued, repeats=repeats, kv_cache_tokens=_kv_cache_tokens(workloads))


def fixed_prompts(workloads: Workloads) -> list[Tokens]:
    """Return more prompts than fit a batch, of mixed lengths and with one prefix. Drafts need real text."""
    limits, room = workloads.limits, len(workloads.document) - _OUTPUT_TOKENS
    prefix = workloads.excerpt(0, min(_SHARED_BLOCKS * limits.block_size, room // 2))
    longest = min(limits.max_num_batched_tokens, room // 2, 512)
    count = min(limits.max_num_seqs + 4, _MOST_PROMPTS)
    prompts = []
    for number in range(1, count + 1):
        prompts.append(prefix + workloads.excerpt(number, 1 + longest * number // (count + 1)))
    return prompts


def _pause(server: Server) -> bool:
    """Return whether the engine now holds requests back."""
    if server.case.parallel.dp > 1 or server.case.roles:  # several engines would not resume at one moment
        return False
    try:
        server.post("/pause?mode=keep&clear_cache=false")
    except RequestFailed as refusal:
        if refusal.status >= 500:
            raise
        return False  # vLLM 0.11 has no such route
    return True


def _read_counters(workloads: Workloads) -> dict[Metric, int]:
    metrics = workloads.client.metrics()
    totals = {}
    for metric, name in _COUNTERS.items():
        if series := metrics.series(name):
            totals[metric] = round(sum(value for _, value in series))
    return totals


def _kv_cache_tokens(workloads: Workloads) -> int | None:
    metrics = workloads.client.metrics()
    blocks = int(metrics.cache_setting("num_gpu_blocks") or 0)
    return blocks * int(metrics.cache_setting("block_size") or 0) or None


def compare_counts(
    ours: Counts, theirs: Counts | None, against: Source, size: float
) -> Iterator[Measurement]:
    """Yield each counter, judged if `theirs` has it. Our best repeat may be no worse than their worst."""
    expected = theirs.by_metric() if theirs else {}
    for metric, values in ours.by_metric().items():
        result = Measurement(workload=WORKLOAD, metric=metric, value=min(values), rounds=len(values))
        if metric == "KV cache capacity":
            result.workload = "launch"
        if result.higher_is_better:
            result.value = max(values)
        if theirs and metric in expected:
            baseline = min(expected[metric]) if result.higher_is_better else max(expected[metric])
            _judge(result, baseline, _slack(metric, baseline, ours, theirs, size))
            result.against = against
        yield result


def _slack(metric: Metric, baseline: int, ours: Counts, theirs: Counts, size: float) -> float:
    """Return by how much a healthy build may be worse."""
    if metric == "KV cache capacity":  # it is what is left after a profiling run, which varies a little
        return size * baseline
    slack = 0.0
    if "accepted draft tokens" in theirs.repeats:  # rounding changes the text, and so which drafts are right
        slack = max(size * baseline, 2 * math.sqrt(baseline))
    if not (ours.queued and theirs.queued):
        slack = max(slack, _UNQUEUED_SLACK * baseline, 2)
    return slack


def _judge(result: Measurement, baseline: int, slack: float) -> None:
    excess = baseline - result.value if result.higher_is_better else result.value - baseline
    result.baseline = baseline
    result.outcome = "failed" if excess > slack else "passed"
    if baseline:
        result.slowdown = excess / baseline
        result.smallest_slowdown = (math.floor(slack) + 1) / baseline
