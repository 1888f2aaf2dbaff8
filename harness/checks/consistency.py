"""The checks that compare a server with itself, and so need no reference."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from harness.checks.client import Completion
from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import ANSWER_TOKENS, SINGLE_PROMPT, Workloads
from harness.errors import HarnessError, require
from harness.matrix.features import Features
from harness.services.errors import RequestFailed

_RANK_PROMPT_TOKENS = 64
_COPIES_PER_RANK = 4  # enough at once that the server's balancer uses every rank
_SCORED_ALONE = 2
_SCORED_NEAR_LIMIT = 3
_CACHE_COUNTERS = ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total")


def check_single_requests(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check one request on each DP rank, while nothing else runs."""
    advice = "Nothing else was running, so suspect the decode kernels, graph replay or the KV cache."
    oracle.require_consistent(workloads.client, workloads.single_answers, "a lone request", advice)


def check_load(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check more requests at once than fit in a batch."""
    client, count = workloads.client, len(workloads.load[0])
    advice = (
        f"{count} requests were sent at once to a batch of {workloads.limits.max_num_seqs}. If a lone "
        "request is right, suspect what changes under load: mixed steps, padding, MoE communication."
    )
    # Prompt logprobs in a full batch could repeat the very error that the load caused.
    few, everything = [], []
    for answers in workloads.load:
        few += answers[:_SCORED_ALONE]
        everything += answers
    for answer in few:
        client.prefetch_logprobs([answer.sequence], answer.rank)
    oracle.require_consistent(client, few, "the first answers under load", advice)
    oracle.require_consistent(client, everything, "answers under load", advice)


def check_draining_batch(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check a batch that shrinks past each size for which a graph was captured."""
    sizes = workloads.drain_sizes
    advice = (
        f"The batch shrank from {sizes[0]} requests to 1. If a lone request is right, suspect padding up "
        "to a graph's capture size, and state left by requests that have ended."
    )
    oracle.require_consistent(workloads.client, workloads.drain(), "a draining batch", advice)


def check_ranks_agree(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check that every DP rank gives one prompt the same logprobs."""
    client, prompt = workloads.client, workloads.excerpt(2, _RANK_PROMPT_TOKENS)
    if workloads.pinned:
        ranks, copies = workloads.ranks, 1
    else:
        ranks, copies = [None], _COPIES_PER_RANK * len(workloads.ranks)
    answers, all_scores = [], []
    with _every_rank_serving(workloads):
        for rank in ranks:
            answers += client.generate([prompt] * copies, ANSWER_TOKENS, rank)
    with _every_rank_serving(workloads):
        for rank in ranks:
            all_scores += client.prompt_logprobs([prompt] * copies, rank)
    first, *others = all_scores
    name = "DP rank" if workloads.pinned else "a prompt spread over the DP ranks, copy"
    for index, scores in enumerate(others, start=1):
        advice = "Every DP rank was given the same prompt, so one of them computes wrongly."
        oracle.require_close(oracle.diff(scores, first), f"{name} {index}", f"those of {name} 0", advice)
    advice = "Suspect state that earlier requests or an idle rank's dummy steps left behind."
    oracle.require_consistent(client, answers, "a request after load", advice)


def check_long_prompts(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check a prompt just longer than a prefill chunk, and one that fills the context."""
    client, limits = workloads.client, workloads.limits
    if answer := workloads.past_chunk():
        advice = f"Its {len(answer.prompt)} tokens leave one for the last chunk: suspect chunked prefill."
        oracle.require_consistent(client, [answer], "a prompt just past a chunk", advice)
    else:
        oracle.measured["a prompt just past a chunk"] = "not asked: one chunk holds the whole context"
    # Prompt logprobs of it all would cost as much as all other checks. The cache holds the document by now.
    answer = workloads.ask(workloads.document, workloads.ranks[0])
    ends = range(len(answer.sequence) + 1)[-_SCORED_NEAR_LIMIT:]
    prefilled = [client.score_last(answer.sequence[:end], answer.rank) for end in ends]
    advice = (
        f"It had {len(answer.prompt)} tokens of {limits.max_model_len}. If short prompts and cache hits are "
        "right, suspect what depends on length: block tables, attention masks, the rotary cache."
    )
    diff = oracle.diff(answer.logprobs[-_SCORED_NEAR_LIMIT:], prefilled)
    oracle.require_close(diff, "an answer at the context limit", "a prefill of the same tokens", advice)


def check_prefix_cache(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check a prompt whose beginning is cached, and that the cache was really hit."""
    client, limits, rank = workloads.client, workloads.limits, workloads.ranks[0]
    case = workloads.server.case.roles.get("prefill", workloads.server.case)
    block = limits.block_size
    # The scheduler's block spans the ranks of context parallelism.
    block *= Features(case).dcp * case.parallel.pcp
    # EAGLE and MTP drop the last block that matched, so they need two for a hit.
    shared = workloads.excerpt(3, min(2 * block, len(workloads.document) - 8))
    needed = 2 * block if "speculation" in workloads.server.capabilities else block

    client.generate([shared + workloads.excerpt(0, 3)], 1, rank)
    hits_before = client.counters("vllm:prefix_cache_hits") if limits.prefix_caching else {}
    # Without a pin, send one request more than there are ranks in all, so that some rank gets two.
    tries = 1 if workloads.pinned else len(workloads.ranks)
    warm = [workloads.ask(shared + workloads.excerpt(4, 3), rank) for _ in range(tries)]
    if limits.prefix_caching and len(shared) < needed:
        oracle.not_judged.append(f"prefix cache hits (they need a max-model-len of {needed + 16})")
    elif hits_before:
        hits = sum(client.counters("vllm:prefix_cache_hits").values()) - sum(hits_before.values())
        oracle.measured["cached tokens"] = hits
        require(hits, f"Prefix caching is on, yet {len(shared)} tokens sent twice made no cache hit.")
    subject = "a prefix cache hit" if limits.prefix_caching else "a repeated prefix"
    advice = "The forced pass reads no cache. If a lone request is right, suspect how cached blocks are read."
    oracle.require_consistent(client, warm, subject, advice)
    if limits.prefix_caching and len(shared) == 2 * block:
        _check_near_hits(workloads, oracle, warm[0], block)
        _check_salt(workloads, warm[0])


def _check_salt(workloads: Workloads, cached: Completion) -> None:
    """Check that a request with a `cache_salt` of its own cannot read the blocks of others."""
    client = workloads.client
    before = client.metrics()
    client.generate([cached.prompt], 1, cached.rank, cache_salt=uuid.uuid4().hex)
    after = client.metrics()
    hits, asked = (after.since(before, name) for name in _CACHE_COUNTERS)
    require(
        not hits or asked > len(cached.prompt),  # then another client was served too
        f"A request with a new `cache_salt` got {hits:.0f} tokens from the prefix cache, which others wrote.",
    )


def _check_near_hits(workloads: Workloads, oracle: LogprobComparator, cached: Completion, block: int) -> None:
    """Check prompts that match cached blocks wholly, nearly, or only in content."""
    shared = cached.prompt[: 2 * block]
    first, second = shared[:block], shared[block:]
    prompts = [
        shared,  # all is cached, so the last token must be computed again
        second + first[:2],  # a cached block, at another position
        first[:-1] + second[:3],  # the first block differs in its last token alone
    ]
    answers = workloads.client.generate(prompts, 2, cached.rank)
    advice = "Suspect how blocks are hashed and matched, and a hit that leaves no token to compute."
    oracle.require_consistent(workloads.client, answers, "prompts that nearly match cached ones", advice)


def check_chat_and_streaming(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check a streamed answer and a chat answer."""
    client, whole = workloads.client, workloads.single_answers[0]
    streamed = client.stream(SINGLE_PROMPT, ANSWER_TOKENS, whole.rank)
    count = len(streamed.tokens)
    require(count == ANSWER_TOKENS, f"Asked for a stream of {ANSWER_TOKENS} tokens, and got {count}.")
    require(
        streamed.tokens != whole.tokens or streamed.text == whole.text,
        f"The same tokens read {streamed.text!r} when streamed and {whole.text!r} when not.",
    )
    oracle.require_consistent(client, [streamed], "a streamed answer", "It was sent with stream=true.")
    try:
        answer = client.chat("Name a colour.", ANSWER_TOKENS, whole.rank)
    except RequestFailed as refusal:
        if "chat template" not in str(refusal.body):
            raise
        oracle.measured["a chat answer"] = "not asked: the model has no chat template"
    else:
        oracle.require_consistent(client, [answer], "a chat answer", "It came from /v1/chat/completions.")


@contextmanager
def _every_rank_serving(workloads: Workloads) -> Iterator[None]:
    """Fail unless every DP rank serves a request in this block. One rank always agrees with itself."""
    before = workloads.client.counters("vllm:request_success")
    if not before and not workloads.pinned:
        raise HarnessError(
            "This vLLM cannot pin a request to a DP rank, and its /metrics do not say which rank served. "
            "Take `disable-log-stats` out of the matrix."
        )
    yield
    if before:
        after = workloads.client.counters("vllm:request_success")
        ranks = map(str, range(len(workloads.ranks)))
        idle = [rank for rank in ranks if after.get(rank, 0) == before.get(rank, 0)]
        require(not idle, f"By /metrics, DP rank {', '.join(idle)} served none of the requests meant for it.")
