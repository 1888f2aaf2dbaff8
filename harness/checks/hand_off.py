"""Checks that a decoder takes the KV of its prefiller, and that the KV is right.

Neither check is enough alone. A decoder that gets no KV computes the prompt itself and answers rightly, and
one that gets damaged KV counts it like any other.
"""

import time
import uuid
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from typing import Any, TypeVar

from harness.checks.client import MAX_PROMPT_LOGPROBS, Completion, Metrics, Tokens, at_once
from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.errors import require
from harness.services.completions import COMPLETIONS, complete

_ANSWER_TOKENS = 12
_FEWEST_REQUESTS = 4
_COUNTER_SECONDS = 3.0  # an answer can arrive before the statistics of its step

_TAKEN = "vllm:external_prefix_cache_hits_total"

T = TypeVar("T")


def check_hand_off(workloads: Workloads, measured: dict[str, Any], not_judged: list[str]) -> None:
    """Check by the decoders' counters that they took new prompts from the prefillers, and computed none."""
    server, before = workloads.server, workloads.client.metrics()
    if not before.by_rank(_TAKEN):
        not_judged.append("whether the decoder takes the KV (its /metrics lack external_prefix_cache_hits)")
        return

    def send(prompt: Tokens, options: dict[str, Any]) -> int:
        complete(server, COMPLETIONS, {"prompt": prompt, "max_tokens": 2, **options})
        return len(prompt)

    lengths = [length for _, length in _on_every_route(workloads, send)]
    sent = sum(lengths)
    # A connector may leave the last token of a prompt to the decoder, and with a draft model its last block.
    spare = sum(min(workloads.limits.block_size, length // 2) for length in lengths)
    deadline = time.monotonic() + _COUNTER_SECONDS
    while True:
        taken, computed, failed = _moved(before, workloads.client.metrics())
        if taken + computed >= sent - spare or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    measured.update(
        {"prompt tokens": sent, "taken by the decoder": taken, "computed by the decoder": computed}
    )
    require(not failed, f"By the decoder's /metrics, {failed} KV transfers failed. Its log says why.")
    require(
        taken >= sent - spare and computed <= spare,
        f"Of {sent} prompt tokens, the decoder took {taken} from the prefiller and computed {computed}. "
        "The answers can still be right, but prefill is not disaggregated. Suspect the connector's settings, "
        "or a proxy that does not pass on kv_transfer_params.",
    )


def check_transferred_kv(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check the decoders' logprobs against a prefiller's own, which no transfer has touched."""
    client = workloads.client

    def send(prompt: Tokens, options: dict[str, Any]) -> Completion:
        return client.generate([prompt], _ANSWER_TOKENS, None, **options)[0]

    answers: dict[str, list[Completion]] = {}
    for route, answer in _on_every_route(workloads, send):
        answers.setdefault(route, []).append(answer)
    advice = (
        "If test_logprobs passes, the prefiller is right: suspect the KV transfer (block IDs, how heads are "
        "split between TP ranks, the cache's layout), and then the decoder."
    )
    for route, own in answers.items():
        prefilled = [logprob for answer in own for logprob in client.rescore(answer)]
        diff = oracle.diff([logprob for answer in own for logprob in answer.logprobs], prefilled)
        oracle.require_close(diff, f"answers {route}", "the prefiller's pass over the same tokens", advice)


def _on_every_route(workloads: Workloads, send: Callable[[Tokens, dict[str, Any]], T]) -> list[tuple[str, T]]:
    """Send prompts that no cache holds, all at once. Return each one's route and result."""
    routes, block = workloads.server.routes, workloads.limits.block_size
    names = list(islice(cycle(routes), max(len(routes), _FEWEST_REQUESTS)))
    room = min(len(workloads.document), MAX_PROMPT_LOGPROBS) - _ANSWER_TOKENS
    # Several blocks, of which the last is full, holds one token, or lies in between.
    lengths = cycle(min(room, length) for length in (4 * block, 3 * block + 1, 3 * block + block // 2))
    calls = []
    for number, name in enumerate(names):
        options = {"cache_salt": uuid.uuid4().hex, **routes[name]}
        calls.append(partial(send, workloads.excerpt(number, next(lengths)), options))
    return list(zip(names, at_once(calls), strict=True))


def _moved(before: Metrics, after: Metrics) -> tuple[int, int, int]:
    """Return the tokens taken and computed, and the failed transfers. Older releases count only the first."""

    def rise(name: str, label: str = "") -> int:
        return round(after.total(name, label) - before.total(name, label))

    computed = rise("vllm:prompt_tokens_by_source_total", 'source="local_compute"')
    failed = rise("vllm:nixl_num_failed_transfers_total") + rise("vllm:mooncake_num_failed_transfers_total")
    return rise(_TAKEN), computed, failed
