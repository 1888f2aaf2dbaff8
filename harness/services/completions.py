"""The OpenAI requests that both the checks and the accuracy tasks send."""

import math
from collections.abc import Sequence
from typing import Any

from harness.errors import require
from harness.services.errors import EngineFailed
from harness.services.server import Server

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"

Json = dict[str, Any]


def tokenize(server: Server, body: Json) -> list[int]:
    """Return the tokens of the body's `prompt` or `messages`."""
    return list(server.post("/tokenize", {"model": server.name, **body})["tokens"])


def complete(server: Server, path: str, body: Json, rank: int | None = None) -> Json:
    """Return the server's reply, with its choices in the order of the prompts."""
    reply: Json = server.post(path, {"model": server.name, **body}, rank=rank)
    raise_if_aborted(path, reply["choices"])
    reply["choices"].sort(key=lambda choice: choice["index"])
    return reply


def complete_batch(server: Server, prompts: Sequence[object], options: Json, rank: int | None) -> list[Json]:
    """Send the prompts in one request, and return a choice for each."""
    choices: list[Json] = complete(server, COMPLETIONS, {"prompt": list(prompts), **options}, rank)["choices"]
    require(len(choices) == len(prompts), f"Sent {len(prompts)} prompts, and got {len(choices)} answers.")
    return choices


def score_prompts(server: Server, prompts: Sequence[Sequence[int]], rank: int | None = None) -> list[Json]:
    """Return each prompt's `token_logprobs` and `top_logprobs`, by position. Position 0 has none."""
    options = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True}
    scores = [choice["logprobs"] for choice in complete_batch(server, prompts, options, rank)]
    for score in scores:
        if any(math.isnan(logprob) for logprob in score["token_logprobs"][1:]):
            raise EngineFailed(COMPLETIONS, 200, "The model computed NaN logprobs for a prompt.")
    return scores


def raise_if_aborted(path: str, choices: Sequence[Json]) -> None:
    """Fail if the engine gave up on a request. It says so with HTTP 200, and sends what it had so far."""
    for choice in choices:
        reason = choice.get("finish_reason")
        if reason in ("abort", "error"):
            raise EngineFailed(path, 200, f"The server gave up on a request: finish_reason '{reason}'.")
