"""Greedy answers, and teacher-forced scores of given tokens, over vLLM's HTTP API."""

import json
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.errors import require
from harness.services.server import Server

# Prompt logprobs take tokens x vocabulary of device memory, for which vLLM reserves none.
MAX_PROMPT_LOGPROBS = 1024

Tokens = tuple[int, ...]
Rank = int | None  # a DP rank; None leaves the choice to the server

_GREEDY = {"temperature": 0, "return_token_ids": True}


@dataclass(frozen=True)
class Completion:
    prompt: Tokens
    tokens: Tokens
    logprobs: Sequence[float]
    text: str
    rank: Rank

    @property
    def sequence(self) -> Tokens:
        return self.prompt + self.tokens


class CompletionClient:
    """Remembers forced passes, so that oracles share them. New weights need a new client."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._prompt_logprobs: dict[tuple[Rank, Tokens], list[float]] = {}

    def tokenize(self, text: str) -> Tokens:
        return tuple(self.server.post("/tokenize", {"model": self.server.name, "prompt": text})["tokens"])

    def generate(
        self, prompts: Sequence[str] | Sequence[Tokens], length: int, rank: Rank, *, may_stop: bool = False
    ) -> list[Completion]:
        choices = self._complete(prompts, rank, max_tokens=length, ignore_eos=not may_stop)
        answers = [_answer([choice], rank) for choice in choices]
        for answer in answers:
            require(
                len(answer.tokens) == length or (may_stop and answer.tokens),
                f"Asked for {length} tokens, and the server sent {len(answer.tokens)}.",
            )
        return answers

    def sample(self, prompts: Sequence[Tokens], length: int, rank: Rank) -> list[Completion]:
        """Return answers that are not greedy, so that unlikely tokens occur, as they do in text."""
        options = {"max_tokens": length, "ignore_eos": True, "temperature": 1, "seed": 0}
        return [_answer([choice], rank) for choice in self._complete(prompts, rank, **options)]

    def stream(self, prompt: str, length: int, rank: Rank) -> Completion:
        body = self._body([prompt], max_tokens=length, ignore_eos=True, stream=True)
        events = list(self.server.stream("/v1/completions", body, rank=rank))
        require(events[-1:] == ["[DONE]"], f"The stream did not end with [DONE], but with {events[-1:]}.")
        chunks = [json.loads(event) for event in events[:-1]]
        errors = [chunk["error"] for chunk in chunks if "error" in chunk]
        require(not errors, f"The stream broke off with {errors}.")
        return _answer([choice for chunk in chunks for choice in chunk["choices"]], rank)

    def chat(self, question: str, length: int, rank: Rank) -> Completion:
        body = {"model": self.server.name, "messages": [{"role": "user", "content": question}], **_GREEDY}
        body |= {"max_tokens": length, "ignore_eos": True, "logprobs": True}
        reply = self.server.post("/v1/chat/completions", body, rank=rank)
        choice = reply["choices"][0]
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        text = choice["message"]["content"] or ""
        return Completion(tuple(reply["prompt_token_ids"]), tuple(choice["token_ids"]), logprobs, text, rank)

    def prompt_logprobs(self, sequences: Sequence[Tokens], rank: Rank) -> list[list[float]]:
        """For each sequence, the logprob of every token after the first. Always asks the server."""
        choices = self._complete(sequences, rank, max_tokens=1, echo=True)
        return [
            choice["logprobs"]["token_logprobs"][1 : len(sequence)]
            for sequence, choice in zip(sequences, choices, strict=True)
        ]

    def prefetch_logprobs(self, sequences: Sequence[Tokens], rank: Rank) -> None:
        """Score in one batch what `score` would ask for one by one."""
        new = [
            sequence
            for sequence in dict.fromkeys(sequences)
            if (rank, sequence) not in self._prompt_logprobs and len(sequence) <= MAX_PROMPT_LOGPROBS
        ]
        if new:
            self._prompt_logprobs.update(
                zip(((rank, one) for one in new), self.prompt_logprobs(new, rank), strict=True)
            )

    def score(self, sequence: Tokens, positions: Sequence[int], rank: Rank) -> list[float]:
        """The logprobs at some positions: from one forced pass as far as it reaches, then one by one."""
        head = sequence[:MAX_PROMPT_LOGPROBS]
        self.prefetch_logprobs([head], rank)
        forced = self._prompt_logprobs[rank, head]
        return [
            forced[position - 1] if position < len(head) else self.score_last(sequence[: position + 1], rank)
            for position in positions
        ]

    def rescore(self, answer: Completion) -> list[float]:
        """The answer's logprobs as prefill computes them, with nothing cached by its generation."""
        sequence, rank = answer.sequence, answer.rank
        positions = range(len(answer.prompt), len(sequence))
        if len(sequence) <= MAX_PROMPT_LOGPROBS:
            return self.score(sequence, positions, rank)
        salt = uuid.uuid4().hex
        self.score_last(
            sequence[: len(sequence) // 2], rank, salt
        )  # once cached, it moves the chunks' borders
        return [self.score_last(sequence[: position + 1], rank, salt) for position in positions]

    def score_last(self, sequence: Tokens, rank: Rank, salt: str | None = None) -> float:
        """Reads the prefix cache, unlike a forced pass. vLLM takes logprobs before it masks tokens."""
        options = {"max_tokens": 1, "allowed_token_ids": sequence[-1:], "cache_salt": salt}
        return _answer(self._complete([sequence[:-1]], rank, **options), rank).logprobs[0]

    def counters(self, name: str) -> dict[str, float]:
        """A Prometheus counter by DP rank. Empty if the server keeps no statistics."""
        totals: dict[str, float] = {}
        if self.server.case.launcher != "serve":
            return totals
        pattern = rf'^{name}_total{{.*?\bengine="(\d+)".*}} (\S+)$'
        for engine, value in re.findall(pattern, self.server.get("/metrics"), re.M):
            totals[engine] = totals.get(engine, 0.0) + float(value)
        return totals

    def _complete(self, prompts: Sequence[Any], rank: Rank, **options: Any) -> list[dict[str, Any]]:
        choices = self.server.post("/v1/completions", self._body(prompts, **options), rank=rank)["choices"]
        require(len(choices) == len(prompts), f"Sent {len(prompts)} prompts, and got {len(choices)} answers.")
        return sorted(choices, key=lambda choice: choice["index"])

    def _body(self, prompts: Sequence[Any], **options: Any) -> dict[str, Any]:
        return {"model": self.server.name, "prompt": list(prompts), "logprobs": 1, **_GREEDY, **options}


def _answer(parts: Sequence[dict[str, Any]], rank: Rank) -> Completion:
    """From one choice, or from the pieces in which it was streamed."""
    tokens = tuple(token for part in parts for token in part["token_ids"])
    logprobs = [logprob for part in parts for logprob in part["logprobs"]["token_logprobs"]]
    require(len(logprobs) == len(tokens), f"{len(tokens)} tokens came with {len(logprobs)} logprobs.")
    text = "".join(part["text"] for part in parts)
    return Completion(tuple(parts[0]["prompt_token_ids"]), tokens, logprobs, text, rank)
