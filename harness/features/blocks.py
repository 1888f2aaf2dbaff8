"""Hybrid attention and context parallelism. Both go wrong where one block of the KV cache meets the next."""

from functools import partial

from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.errors import require
from harness.matrix.features import Features
from harness.services.threads import at_once

_BLOCKS = 3
_LENGTH = 8  # of an answer
_HITS = "vllm:prefix_cache_hits_total"


def check_hybrid_attention(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check that the layers keep two kinds of state, and that it is right across blocks and requests."""
    server = workloads.server
    sizes: dict[str, int] = {}
    for worker in server.gather("npu_matrix_cache_kinds"):  # a stage of a pipeline may have only one kind
        sizes |= worker["block_sizes"]
    oracle.measured["block sizes"] = sizes
    if len(sizes) < 2:  # vLLM may keep a window as it keeps the whole context, which is slower but right
        oracle.not_judged.append(f"a hybrid KV cache (the engine keeps only {', '.join(sizes)})")
    # Without a prefix cache, a recurrent state has one block for the whole context.
    block = max(size for size in (*sizes.values(), 1) if size < workloads.limits.max_model_len)
    advice = (
        "Suspect the recurrent state or the window: how it is carried between chunks, blocks and requests."
    )
    _check_borders(workloads, oracle, max(block, workloads.limits.block_size), advice)


def check_context_parallel(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check the workers' groups, and prompts that leave some ranks with no token, one, or one more."""
    ranks = 1
    for _, case, workers in workloads.server.read_groups():
        features = Features(case)
        ranks = max(ranks, features.dcp * case.parallel.pcp)
        for worker in workers:
            for kind, group, size in (
                ("DCP", worker.dcp, features.dcp),
                ("PCP", worker.pcp, case.parallel.pcp),
            ):
                seen = group.size if group else 1
                require(seen == size, f"{worker.name}: expected a {kind} group of {size}, not of {seen}.")
    advice = (
        "Suspect how the tokens are dealt to the context parallel ranks, and how their results are joined."
    )
    _check_borders(workloads, oracle, workloads.limits.block_size * ranks, advice)


def _check_borders(workloads: Workloads, oracle: LogprobComparator, block: int, advice: str) -> None:
    client, rank = workloads.client, workloads.ranks[0]
    room = len(workloads.document) - 4 * _LENGTH
    blocks = min(_BLOCKS, room // block)
    if blocks < _BLOCKS:
        needed = _BLOCKS * block + 5 * _LENGTH
        oracle.not_judged.append(f"a context of {_BLOCKS} blocks (it needs a max-model-len of {needed})")
    # An answer crosses the first border. The other prompts end on a border, or just past one.
    lengths = [1, 2, 3, block - _LENGTH // 2, block, block + 1, 2 * block + 1, blocks * block + 2]
    prompts = [workloads.excerpt(11 + start, min(length, room)) for start, length in enumerate(lengths)]
    prompts = [prompt for prompt in prompts if prompt]

    def send(again: str) -> None:
        calls = []
        for number, prompt in enumerate(prompts):  # they end in turn, so that rows of the batch move
            calls.append(partial(client.generate, [prompt], _LENGTH + number % 3 * 2, rank))
        for [answer] in at_once(calls):
            subject = f"an answer to {len(answer.prompt)} tokens{again}"
            oracle.require_consistent(client, [answer], subject, f"A block has {block}. {advice}")

    send("")
    # The same prompts now hit the cache, and the short ones take over the state of requests that have ended.
    before = client.metrics()
    send(", sent again")
    if workloads.limits.prefix_caching and blocks == _BLOCKS and before.by_rank(_HITS):
        hits = oracle.measured["cached tokens"] = client.metrics().since(before, _HITS)
        require(hits, f"Prefix caching is on, yet {blocks} blocks of {block} tokens sent twice made no hit.")
