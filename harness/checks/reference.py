"""Measures a reference on a server, and compares a server with a reference."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.checks.client import MAX_PROMPT_LOGPROBS
from harness.checks.degenerate import count_degenerate, find_excess
from harness.checks.logprobs import LogprobComparator, LogprobDiff, on_rank
from harness.checks.workloads import SAMPLES, Workloads
from harness.errors import require
from harness.references.data import DEPTH, FORMAT, Reference, Sample
from harness.services.errors import ServerFault

_NOISE_ANSWERS = 8  # in one batch, so they cost the time of one
_NOISE_TOKENS = 48  # in each
_NOISE_PASSAGE = 256
_BETWEEN_SERVERS = 1.5  # two servers differ more than one server's decode and prefill, which share kernels
_WINDOW = 128  # judged on its own too, so that an error far into a prompt is not averaged away


def scored_positions(length: int) -> list[int]:
    """Return all positions that one request can score, then a few below each power of two."""
    positions = list(range(1, MAX_PROMPT_LOGPROBS))
    for end in (2048, 4096, DEPTH):
        positions += range(end - 48, end - 32)  # each costs a request
    return [position for position in positions if position < length]


def measure_noise(workloads: Workloads) -> float:
    """Return how far apart two right servers may be, from how far one is from itself.

    Two ways of computing may share all their kernels and agree exactly, so the larger result counts.
    """
    client, rank = workloads.client, workloads.ranks[0]
    prompts = [workloads.excerpt(0, 2 + 2 * index) for index in range(_NOISE_ANSWERS)]
    answers = client.sample(prompts, min(_NOISE_TOKENS, len(workloads.document) // 2), rank)
    client.prefetch_logprobs([answer.sequence for answer in answers], rank)
    decoded: list[float] = []
    prefilled: list[float] = []
    for answer in answers:
        decoded += answer.logprobs
        prefilled += client.rescore(answer)

    # Behind another prompt, the passage meets other shapes of batch and other borders of chunks.
    passage = workloads.excerpt(0, _NOISE_PASSAGE)
    _, in_batch = client.prompt_logprobs([prompts[-1], passage], rank)
    alone = workloads.score_document(range(1, len(passage)))

    diffs = (LogprobDiff.between(decoded, prefilled, 0), LogprobDiff.between(in_batch, alone, 0))
    return _BETWEEN_SERVERS * max(diff.mean for diff in diffs)


def measure_reference(workloads: Workloads, source: str) -> Reference:
    """Return a server's own figures, to compare other servers with."""
    answers = workloads.load[0][:SAMPLES]
    positions = scored_positions(len(workloads.document))
    return Reference(
        format=FORMAT,
        source=source,
        noise=measure_noise(workloads),
        tokens=list(workloads.document[:DEPTH]),
        logprobs=dict(zip(positions, workloads.score_document(positions), strict=True)),
        samples=[Sample(tokens=list(answer.tokens), text=answer.text) for answer in answers],
    )


def compare_document(
    oracle: LogprobComparator, seen: dict[int, float], expected: dict[int, float]
) -> tuple[LogprobDiff, str]:
    """Return the first diff beyond noise and what to suspect, or else the diff over all shared positions."""
    positions = [position for position in expected if position in seen]

    def diff_at(some: list[int]) -> LogprobDiff:
        return oracle.diff([seen[one] for one in some], [expected[one] for one in some])

    everywhere = "They differ from the start, so suspect the weights, their layout or sharding, or a kernel."
    for start in range(0, len(positions), _WINDOW):
        diff = diff_at(positions[start : start + _WINDOW])
        if not diff.within_noise:
            later = f"They agree up to position {positions[start]}, so suspect what depends on length."
            return diff, later if start else everywhere
    return diff_at(positions), everywhere


def check_logprobs(workloads: Workloads, oracle: LogprobComparator, reference: Reference) -> None:
    """Check that the document's logprobs are the reference's."""
    positions = [position for position in reference.logprobs if position < len(workloads.document)]
    with _naming_chunks(workloads):
        seen = dict(zip(positions, workloads.score_document(positions), strict=True))
    oracle.measured.update({"reference": reference.source, "noise": oracle.noise})
    diff, advice = compare_document(oracle, seen, reference.logprobs)
    subject = "the document" + on_rank(workloads.ranks[0])
    oracle.require_close(diff, subject, f"the reference ({reference.source})", advice)


@contextmanager
def _naming_chunks(workloads: Workloads) -> Iterator[None]:
    """Say what was new to a server that is lost in this block: a case's first prompt of several chunks."""
    length, chunk = min(len(workloads.document), MAX_PROMPT_LOGPROBS), workloads.limits.max_num_batched_tokens
    try:
        yield
    except ServerFault as fault:
        if length <= chunk:
            raise
        doing = (
            f"It was scoring one prompt of {length} tokens in chunks of {chunk}. A short prompt had worked, "
            "so suspect chunked prefill or prompt logprobs."
        )
        raise ServerFault(f"{fault}\n{doing}", fault.cause) from None


def check_samples(workloads: Workloads, oracle: LogprobComparator, reference: Reference) -> None:
    """Check that empty, looping and garbled answers are not much more common than in the reference."""
    for rank, answers in zip(workloads.ranks, workloads.load, strict=True):
        oracle.measured["answers" + on_rank(rank)] = count_degenerate(answers[:SAMPLES], reference.samples)
        excess = find_excess(answers[:SAMPLES], reference.samples)
        require(not excess, f"Too many answers under load{on_rank(rank)} are {excess}.")
