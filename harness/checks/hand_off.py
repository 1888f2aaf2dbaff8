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

from harness.checks.client import MAX_PROMPT_LOGPROBS, Completion, Tokens
from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.errors import HarnessError, require
from harness.services.completions import COMPLETIONS, complete
from harness.services.endpoint import missing_capabilities
from harness.services.metrics import Metrics
from harness.services.threads import at_once

_ANSWER_TOKENS = 12
_FEWEST_REQUESTS = 4
_COUNTER_SECONDS = 3.0  # an answer can arrive before the statistics of its step

_TAKEN = "vllm:external_prefix_cache_hits_total"
_FAILED = ("vllm:nixl_num_failed_transfers_total", "vllm:mooncake_num_failed_transfers_total")

T = TypeVar("T")


def check_hand_off(workloads: Workloads, measured: dict[str, Any], not_judged: list[str]) -> None:
    """Check by the decoders' counters that they took new prompts from the prefillers, and computed none."""
    server, before = workloads.server, workloads.client.metrics()
    if server.engine.lacks("kv_transfer_counter"):
        not_judged.append("whether the decoder takes the KV (this release does not count it)")
        return
    if reason := missing_capabilities(server.case.roles.get("decode", server.case)).get("metrics"):
        raise HarnessError(f"Only its counters show that the decoder takes the KV, and {reason}.")
    require(before.by_rank(_TAKEN), f"The decoder's /metrics lack {_TAKEN}, so no transfer is proven.")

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
    computed = after.since(before, "vllm:prompt_tokens_by_source_total", 'source="local_compute"')
    failed = sum(after.since(before, counter) for counter in _FAILED)
    return after.since(before, _TAKEN), computed, failed
