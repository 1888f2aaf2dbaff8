"""Gets completions and prompt logprobs from a server, for the checks."""

import json
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.errors import require
from harness.services import completions
from harness.services.completions import CHAT, COMPLETIONS, Json
from harness.services.server import Server

# Prompt logprobs take tokens x vocabulary of device memory, for which vLLM reserves none.
MAX_PROMPT_LOGPROBS = 1024

Tokens = tuple[int, ...]
Rank = int | None  # a DP rank; None leaves the choice to the server

_GREEDY = {"temperature": 0, "logprobs": 1, "return_token_ids": True}


@dataclass(frozen=True)
class Completion:
    """What a server generated for one prompt."""

    prompt: Tokens
    tokens: Tokens
    logprobs: Sequence[float]  # of `tokens`
    text: str
    rank: Rank

    @property
    def sequence(self) -> Tokens:
        return self.prompt + self.tokens


class CompletionClient:
    """Sends a check's requests. It caches prompt logprobs, so new weights need a new client."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._cached: dict[tuple[Rank, Tokens], list[float]] = {}

    def tokenize(self, text: str) -> Tokens:
        return tuple(completions.tokenize(self.server, {"prompt": text}))

    def generate(
        self,
        prompts: Sequence[str] | Sequence[Tokens],
        length: int,
        rank: Rank,
        *,
        may_stop: bool = False,
        **options: Any,
    ) -> list[Completion]:
        """Return a greedy answer of ``length`` tokens to each prompt. ``may_stop`` allows fewer."""
        if isinstance(prompts, str):
            raise TypeError(f"generate takes a list of prompts. Write [{prompts!r}].")
        answers = self._complete(prompts, rank, max_tokens=length, ignore_eos=not may_stop, **options)
        for answer in answers:
            require(
                len(answer.tokens) == length or (may_stop and answer.tokens),
                f"Asked for {length} tokens, and the server sent {len(answer.tokens)}.",
            )
        return answers

    def sample(self, prompts: Sequence[Tokens], length: int, rank: Rank) -> list[Completion]:
        """Return answers that are not greedy, so that unlikely tokens occur, as they do in text."""
        return self._complete(prompts, rank, max_tokens=length, ignore_eos=True, temperature=1, seed=0)

    def stream(self, prompt: str, length: int, rank: Rank) -> Completion:
        """Return a greedy answer, joined from the events of a stream."""
        body = {"model": self.server.name, "prompt": [prompt], "max_tokens": length, **_GREEDY}
        body |= {"ignore_eos": True, "stream": True}
        events = list(self.server.stream(COMPLETIONS, body, rank=rank))
        require(events[-1:] == ["[DONE]"], f"The stream did not end with [DONE], but with {events[-1:]}.")
        pieces = []
        for event in events[:-1]:
            chunk = json.loads(event)
            require("error" not in chunk, f"The stream broke off with {chunk.get('error')}.")
            pieces += chunk["choices"]
        require(pieces, "The stream ended before its first token.")
        completions.raise_if_aborted(COMPLETIONS, pieces)
        return _join(pieces, rank)

    def chat(self, question: str, length: int, rank: Rank) -> Completion:
        """Return a greedy answer to one chat message."""
        body: Json = {"messages": [{"role": "user", "content": question}], **_GREEDY}
        body |= {"max_tokens": length, "ignore_eos": True, "logprobs": True}
        reply = completions.complete(self.server, CHAT, body, rank)
        choice = reply["choices"][0]
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        text = choice["message"]["content"] or ""
        return Completion(tuple(reply["prompt_token_ids"]), tuple(choice["token_ids"]), logprobs, text, rank)

    def prompt_logprobs(self, sequences: Sequence[Tokens], rank: Rank) -> list[list[float]]:
        """Return the logprob of every token after the first, for each sequence. Always asks the server."""
        scores = completions.score_prompts(self.server, sequences, rank)
        logprobs = []
        for sequence, score in zip(sequences, scores, strict=True):
            logprobs.append(score["token_logprobs"][1 : len(sequence)])
        return logprobs

    def prefetch_logprobs(self, sequences: Sequence[Tokens], rank: Rank) -> None:
        """Score in one batch what `score` would ask for one by one."""
        new = []
        for sequence in dict.fromkeys(sequences):
            if (rank, sequence) not in self._cached and len(sequence) <= MAX_PROMPT_LOGPROBS:
                new.append(sequence)
        if not new:
            return
        for sequence, logprobs in zip(new, self.prompt_logprobs(new, rank), strict=True):
            self._cached[rank, sequence] = logprobs

    def score(self, sequence: Tokens, positions: Sequence[int], rank: Rank) -> list[float]:
        """Return the logprobs at some positions. Each one past `MAX_PROMPT_LOGPROBS` costs a request."""
        head = sequence[:MAX_PROMPT_LOGPROBS]
        self.prefetch_logprobs([head], rank)
        logprobs = []
        for position in positions:
            if position < len(head):
                logprobs.append(self._cached[rank, head][position - 1])
            else:
                logprobs.append(self.score_last(sequence[: position + 1], rank))
        return logprobs

    def rescore(self, answer: Completion) -> list[float]:
        """Return the answer's logprobs as prefill computes them, with nothing cached by its generation."""
        sequence, rank = answer.sequence, answer.rank
        positions = range(len(answer.prompt), len(sequence))
        if len(sequence) <= MAX_PROMPT_LOGPROBS:
            return self.score(sequence, positions, rank)
        salt = uuid.uuid4().hex
        # Once the first half is cached, the chunks of the rest have other borders than in generation.
        self.score_last(sequence[: len(sequence) // 2], rank, salt)
        return [self.score_last(sequence[: position + 1], rank, salt) for position in positions]

    def score_last(self, sequence: Tokens, rank: Rank, salt: str | None = None) -> float:
        """Return the last token's logprob. Unlike `prompt_logprobs`, this reads the prefix cache."""
        # vLLM takes logprobs before it masks the tokens that are not allowed.
        options = {"max_tokens": 1, "allowed_token_ids": sequence[-1:], "cache_salt": salt}
        [answer] = self._complete([sequence[:-1]], rank, **options)
        return answer.logprobs[0]

    def counters(self, name: str) -> dict[str, float]:
        """Return a Prometheus counter's value for each DP rank, or {} if the server keeps no statistics."""
        totals: dict[str, float] = {}
        if "metrics" not in self.server.capabilities:
            return totals
        pattern = rf'^{name}_total{{.*?\bengine="(\d+)".*}} (\S+)$'
        for engine, value in re.findall(pattern, self.server.get("/metrics"), re.M):
            totals[engine] = totals.get(engine, 0.0) + float(value)
        return totals

    def _complete(self, prompts: Sequence[object], rank: Rank, **options: object) -> list[Completion]:
        choices = completions.complete_batch(self.server, prompts, _GREEDY | options, rank)
        return [_join([choice], rank) for choice in choices]


def _join(pieces: Sequence[Json], rank: Rank) -> Completion:
    """Return the completion in one choice, or in the pieces in which it was streamed."""
    tokens, logprobs, text = [], [], ""
    for piece in pieces:
        tokens += piece["token_ids"]
        logprobs += piece["logprobs"]["token_logprobs"]
        text += piece["text"]
    require(len(logprobs) == len(tokens), f"{len(tokens)} tokens came with {len(logprobs)} logprobs.")
    return Completion(tuple(pieces[0]["prompt_token_ids"]), tuple(tokens), logprobs, text, rank)
