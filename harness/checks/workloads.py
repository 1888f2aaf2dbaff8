"""What the checks send to a server, sized from the limits that its workers report.

A workload that several checks judge is sent once.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

from harness.checks import text
from harness.checks.client import MAX_PROMPT_LOGPROBS, Completion, CompletionClient, Rank, Tokens
from harness.engines.evidence import Limits
from harness.services import completions
from harness.services.errors import RequestFailed
from harness.services.server import Server
from harness.services.threads import at_once

ANSWER_TOKENS = 6

# The first requests of the load, which are long enough to loop and which a reference answers too.
SAMPLES = 9
SAMPLE_TOKENS = 8

SINGLE_PROMPT = "The capital of France is"

_UNCAPTURED_BATCH = 4  # how large a draining batch starts where no graph is captured
_ARRIVAL_SECONDS = 0.06  # within which requests that were sent together reach the engine


@dataclass(frozen=True)
class _Batch:
    prompts: Sequence[str]
    length: int
    rank: Rank
    may_stop: bool = False


class Workloads:
    """The `workloads` fixture. The checks of a case share it, and so share its answers."""

    def __init__(self, server: Server, known_tokens: Sequence[int] = ()) -> None:
        """``known_tokens`` is the document as far as a reference has scored it."""
        self.server = server
        self.client = CompletionClient(server)
        self._known_tokens = tuple(known_tokens)
        dp = server.case.parallel.dp
        self.pinned = dp > 1 and server.engine.honours_rank_pin and not server.case.proxy
        self.ranks: list[Rank] = [rank if self.pinned else None for rank in range(dp)]

    @cached_property
    def limits(self) -> Limits:
        return self.server.limits

    @cached_property
    def document(self) -> Tokens:
        """Return the longest prompt that leaves room for an answer."""
        length = self.limits.max_model_len - ANSWER_TOKENS
        tokens = self.client.tokenize(text.document(length))
        return (self._known_tokens + tokens[len(self._known_tokens) :])[:length]

    def excerpt(self, start: int, length: int) -> Tokens:
        """Return a part of the document. Parts with different starts share no block of the prefix cache."""
        return self.document[start : start + length]

    @cached_property
    def words(self) -> dict[int, str]:
        """Return a few tokens of plain letters with their text, from which a check can build any answer."""
        tokens = list(dict.fromkeys(self.client.tokenize_piece(text.PLAIN_WORDS)))
        # Behind another token, since some tokenizers drop the space that begins a text.
        calls = [partial(self.client.detokenize, [tokens[0], token]) for token in tokens]
        first = self.client.detokenize(tokens[:1])
        return {token: both.removeprefix(first) for token, both in zip(tokens, at_once(calls), strict=True)}

    @cached_property
    def has_chat(self) -> bool:
        """Return whether vLLM's own chat route can answer, which takes a chat template."""
        if not {"chat", "api_server"} <= self.server.capabilities:
            return False
        try:
            completions.tokenize(self.server, {"messages": [{"role": "user", "content": SINGLE_PROMPT}]})
        except RequestFailed as refusal:
            if "chat template" not in refusal.body:
                raise
            return False
        return True

    def ask(self, prompt: Tokens, rank: Rank) -> Completion:
        return self.client.generate([prompt], ANSWER_TOKENS, rank)[0]

    @cached_property
    def single_answers(self) -> list[Completion]:
        """Return the answer to one request on each DP rank, sent while the other ranks are idle."""
        return [self.client.generate([SINGLE_PROMPT], ANSWER_TOKENS, rank)[0] for rank in self.ranks]

    def score_document(self, positions: Sequence[int]) -> list[float]:
        return self.client.score(self.document, positions, self.ranks[0])

    def past_chunk(self) -> Completion | None:
        """Return the answer to a prompt one token longer than a chunk, or None if that cannot fit.

        Its last prefill step holds one token, and so looks like a decode step.
        """
        length = self.limits.max_num_batched_tokens + 1
        if length + 1 >= len(self.document):
            return None
        return self.ask(self.excerpt(1, length), self.ranks[0])

    @cached_property
    def load(self) -> list[list[Completion]]:
        """Return each DP rank's answers to more requests than fit a batch, which mix prefill and decode."""
        prompts = text.openings(max(self.limits.max_num_seqs, SAMPLES) + 4)
        # Cut from the end: a model's logprobs can be chaotic in bfloat16 when text starts mid-sentence.
        others = [" ".join(one.split()[:3]) for one in prompts[SAMPLES:]]
        batches = []
        for rank in self.ranks:
            batches.append(_Batch(prompts[:SAMPLES], SAMPLE_TOKENS, rank, may_stop=True))
            batches += [_Batch(others[::2], 2, rank), _Batch(others[1::2], 3, rank)]
        answers = self._at_once(batches)
        return [answers[start : start + len(prompts)] for start in range(0, len(answers), len(prompts))]

    @cached_property
    def drain_sizes(self) -> list[int]:
        """Return each capture size and the size above it, which is padded the most. The largest is first."""
        captured = self.limits.capture_sizes or range(1, _UNCAPTURED_BATCH)
        sizes = {1, *captured, *(size + 1 for size in captured)}
        return sorted({min(size, self.limits.max_num_seqs) for size in sizes}, reverse=True)

    def drain(self) -> list[Completion]:
        """Return the answers to requests that end in turn, so that the batch passes each of `drain_sizes`."""
        prompts, sizes = text.openings(self.drain_sizes[0]), self.drain_sizes
        longest = min(self.limits.max_model_len, MAX_PROMPT_LOGPROBS) // 2
        # Requests arrive at slightly different times. Their lengths must differ by more steps than that,
        # or two could end in one step and skip a size.
        began = time.monotonic()
        self.client.generate([SINGLE_PROMPT], 2, self.ranks[0])
        step_seconds = (time.monotonic() - began) / 2
        apart = min(2 + int(_ARRIVAL_SECONDS / step_seconds), longest // (len(sizes) + 1))
        apart = max(1, apart)
        batches = []
        for number, rank in enumerate(self.ranks):
            length = 1 + 2 * number  # so that the ranks end at different steps
            for size, smaller in pairwise([*sizes, 0]):
                length += apart
                batches.append(_Batch(prompts[smaller:size], min(length, longest), rank))
        return self._at_once(batches)

    def _at_once(self, batches: Sequence[_Batch]) -> list[Completion]:
        def send(batch: _Batch) -> list[Completion]:
            return self.client.generate(batch.prompts, batch.length, batch.rank, may_stop=batch.may_stop)

        replies = at_once([partial(send, batch) for batch in batches])
        return [answer for answers in replies for answer in answers]
