"""Gets completions and prompt logprobs from a server, for the checks."""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from harness.errors import HarnessError, require
from harness.services import completions
from harness.services.completions import CHAT, COMPLETIONS, Json
from harness.services.endpoint import missing_capabilities
from harness.services.metrics import Metrics
from harness.services.server import Server
from harness.services.threads import at_once

# Prompt logprobs take tokens x vocabulary of device memory, for which vLLM reserves none.
MAX_PROMPT_LOGPROBS = 1024

Tokens = tuple[int, ...]
Rank = int | None  # a DP rank; None leaves the choice to the server


@dataclass(frozen=True)
class Completion:
    """What a server generated for one prompt."""

    prompt: Tokens
    tokens: Tokens
    logprobs: Sequence[float]  # of `tokens`
    text: str
    rank: Rank
    top: Sequence[Mapping[int, float]] = field(default=(), compare=False)  # the likeliest tokens of each step
    finish_reason: str | None = field(default=None, compare=False)
    stop_reason: str | int | None = field(default=None, compare=False)

    @property
    def sequence(self) -> Tokens:
        return self.prompt + self.tokens


class CompletionClient:
    """Sends a check's requests. It caches prompt logprobs, so new weights need a new client."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._cached: dict[tuple[Rank, Tokens], list[float]] = {}
        self._greedy: Json = {"temperature": 0, "return_token_ids": True}
        if "logprobs" in server.capabilities:
            self._greedy["logprobs"] = 1

    def tokenize(self, text: str) -> Tokens:
        return tuple(completions.tokenize(self.server, {"prompt": text}))

    def tokenize_piece(self, text: str) -> Tokens:
        """Return the tokens of a part of a text, with no BOS token before them."""
        return tuple(completions.tokenize(self.server, {"prompt": text, "add_special_tokens": False}))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self.server.post("/detokenize", {"model": self.server.name, "tokens": tokens})["prompt"])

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
        body = {"model": self.server.name, "prompt": [prompt], "max_tokens": length, **self._greedy}
        body |= {"ignore_eos": True, "stream": True}
        pieces = []
        for chunk in self.chunks(COMPLETIONS, body, rank):
            pieces += chunk["choices"]
        require(pieces, "The stream ended before its first token.")
        completions.raise_if_aborted(COMPLETIONS, pieces)
        return join_pieces(pieces, rank)

    def chunks(self, path: str, body: Json, rank: Rank) -> Iterator[Json]:
        """Yield the decoded events of a stream, and fail unless it ends properly."""
        last = []
        for event in self.server.stream(path, body, rank=rank):
            last = [event]
            if event != "[DONE]":
                chunk = json.loads(event)
                require("error" not in chunk, f"The stream broke off with {chunk.get('error')}.")
                yield chunk
        require(last == ["[DONE]"], f"The stream did not end with [DONE], but with {last}.")

    def chat(self, question: str, length: int, rank: Rank) -> Completion:
        """Return a greedy answer to one chat message."""
        body: Json = {"messages": [{"role": "user", "content": question}], **self._greedy}
        body |= {"max_tokens": length, "ignore_eos": True, "logprobs": True}
        reply = completions.complete(self.server, CHAT, body, rank)
        choice = reply["choices"][0]
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        text = choice["message"]["content"] or ""
        return Completion(tuple(reply["prompt_token_ids"]), tuple(choice["token_ids"]), logprobs, text, rank)

    def prompt_logprobs(self, sequences: Sequence[Tokens], rank: Rank) -> list[list[float]]:
        """Return the logprob of every token after the first, for each sequence. Always asks the server."""
        if "prompt_logprobs" not in self.server.capabilities:
            return [self.score_each(sequence, range(1, len(sequence)), rank) for sequence in sequences]
        scores = completions.score_prompts(self.server, sequences, rank)
        logprobs = []
        for sequence, score in zip(sequences, scores, strict=True):
            logprobs.append(score["token_logprobs"][1 : len(sequence)])
        return logprobs

    def prefetch_logprobs(self, sequences: Sequence[Tokens], rank: Rank) -> None:
        """Score in one batch what `score` would ask for one by one."""
        if "prompt_logprobs" not in self.server.capabilities:
            return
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
        if "prompt_logprobs" not in self.server.capabilities:
            return self.score_each(sequence, positions, rank)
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

    def score_each(self, sequence: Tokens, positions: Sequence[int], rank: Rank) -> list[float]:
        """Return the logprobs at some positions with a request for each, which needs no prompt logprobs."""
        if reason := missing_capabilities(self.server.case).get("logprobs"):
            raise HarnessError(f"This case has no logprobs to compare: {reason}.")
        salt = uuid.uuid4().hex  # so that nothing is read that an earlier request cached
        if self.server.engine.mixes_token_masks:
            return at_once([partial(self.score_last, sequence[: at + 1], rank, salt) for at in positions])
        if "speculation" in self.server.capabilities:  # which takes no bias either
            return [self.score_last(sequence[: at + 1], rank, salt) for at in positions]

        def score_by_bias(position: int) -> float:
            options = {"max_tokens": 1, "logit_bias": {sequence[position]: 100}, "cache_salt": salt}
            [answer] = self._complete([sequence[:position]], rank, **options)
            return answer.logprobs[0]

        return at_once([partial(score_by_bias, position) for position in positions])

    def score_last(self, sequence: Tokens, rank: Rank, salt: str | None = None) -> float:
        """Return the last token's logprob. Unlike `prompt_logprobs`, this reads the prefix cache."""
        # vLLM takes logprobs before it masks the tokens that are not allowed.
        options = {"max_tokens": 1, "allowed_token_ids": sequence[-1:], "cache_salt": salt}
        [answer] = self._complete([sequence[:-1]], rank, **options)
        return answer.logprobs[0]

    def counters(self, name: str) -> dict[str, float]:
        """Return a Prometheus counter's value for each DP rank, or {} if the server keeps no statistics."""
        return self.metrics().by_rank(f"{name}_total")

    def metrics(self) -> Metrics:
        """Return the server's statistics as they are now."""
        if "metrics" not in self.server.capabilities:
            return Metrics("")
        return Metrics(self.server.get("/metrics"))

    def _complete(self, prompts: Sequence[object], rank: Rank, **options: object) -> list[Completion]:
        choices = completions.complete_batch(self.server, prompts, self._greedy | options, rank)
        return [join_pieces([choice], rank, "logprobs" in self._greedy) for choice in choices]


def join_pieces(pieces: Sequence[Json], rank: Rank, with_logprobs: bool = True) -> Completion:
    """Return the completion in one choice, or in the pieces in which it was streamed."""
    tokens: list[int] = []
    top: list[dict[int, float]] = []
    logprobs, text = [], ""
    for piece in pieces:
        tokens += piece["token_ids"] or []
        text += piece["text"]
        given = piece.get("logprobs") or {}
        logprobs += given.get("token_logprobs", [])
        top += map(_by_token, given.get("top_logprobs", []))
    require(
        len(logprobs) == len(tokens) or not with_logprobs,
        f"{len(tokens)} tokens came with {len(logprobs)} logprobs.",
    )
    prompt, last = tuple(pieces[0]["prompt_token_ids"]), pieces[-1]
    return Completion(
        prompt, tuple(tokens), logprobs, text, rank, top, last.get("finish_reason"), last.get("stop_reason")
    )


def _by_token(top: Mapping[str, float] | None) -> dict[int, float]:
    """Return top logprobs by token. They name tokens only under `return_tokens_as_token_ids`."""
    by_token = {}
    for name, logprob in (top or {}).items():
        if name.startswith("token_id:"):
            by_token[int(name.removeprefix("token_id:"))] = logprob
    return by_token
