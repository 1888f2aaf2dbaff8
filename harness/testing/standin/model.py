"""A made-up language model with a right sampler. A token is an ASCII character, and "^" is EOS."""

import math
import random
import zlib
from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

EOS = ord("^")
VOCABULARY = range(128)
_LETTERS = range(ord("a"), ord("z") + 1)
_WINDOW = 4  # tokens that the model looks back
_TOP_LOGIT = 10.0  # only the repetition penalty depends on it


def likeliest(context: Sequence[int]) -> int:
    return _LETTERS[_hash(context) % len(_LETTERS)]


def likeliest_few(context: Sequence[int], count: int) -> list[int]:
    first = likeliest(context) - _LETTERS[0]
    return [_LETTERS[(first + rank) % len(_LETTERS)] for rank in range(count)]


def logprob_of(token: int, context: Sequence[int], weights: int) -> float:
    """Return a term of a geometric series: the letters from the likeliest on, and then all other tokens."""
    return logprobs_of([token], context, weights)[token]


def logprobs_of(tokens: Sequence[int], context: Sequence[int], weights: int) -> dict[int, float]:
    best = likeliest(context)
    ratio = 0.75 + 0.15 * _hash(context, weights) / 2**32
    logprobs = {}
    for token in tokens:
        rank = (token - best) % len(_LETTERS) if token in _LETTERS else len(_LETTERS) + token % _LETTERS[0]
        logprobs[token] = math.log(1 - ratio) + rank * math.log(ratio)
    return logprobs


def generate(prompt: Sequence[int], body: Json, weights: int, chance: random.Random) -> Json:
    """Return the `token_ids`, `text`, `finish_reason` and `stop_reason` of one answer, as vLLM would."""
    tokens: list[int] = []
    stop_tokens = {*body.get("stop_token_ids", ()), *([] if body.get("ignore_eos") else [EOS])}
    stops = body.get("stop", [])
    stops = [stops] if isinstance(stops, str) else stops
    text, finish_reason = "", "length"
    stop_reason: str | int | None = None
    while len(tokens) < body["max_tokens"] and finish_reason == "length":
        may_stop = len(tokens) >= body.get("min_tokens", 0)
        allowed = set(body.get("allowed_token_ids") or VOCABULARY) - (set() if may_stop else stop_tokens)
        for word in body.get("bad_words", ()):
            if text.endswith(word[:-1]):
                allowed.discard(ord(word[-1]))
        token = _pick(_logits(sorted(allowed), prompt, tokens, body, weights), body, chance)
        tokens.append(token)
        if token in stop_tokens:
            finish_reason, stop_reason = "stop", None if token == EOS else token
        elif token != EOS or not body.get("skip_special_tokens", True):
            text += chr(token)
            for stop in stops:
                if may_stop and text.endswith(stop):
                    finish_reason, stop_reason = "stop", stop
                    text = text if body.get("include_stop_str_in_output") else text.removesuffix(stop)
    return {"token_ids": tokens, "text": text, "finish_reason": finish_reason, "stop_reason": stop_reason}


def _logits(
    allowed: Sequence[int], prompt: Sequence[int], answer: list[int], body: Json, weights: int
) -> dict[int, float]:
    context = [*prompt, *answer]
    logits = {token: _TOP_LOGIT + value for token, value in logprobs_of(allowed, context, weights).items()}
    for name, bias in (body.get("logit_bias") or {}).items():
        if int(name) in logits:
            logits[int(name)] += bias
    penalty = body.get("repetition_penalty", 1)
    for token in logits.keys() & context:
        logits[token] *= 1 / penalty if logits[token] > 0 else penalty
    for token in logits.keys() & answer:
        logits[token] -= body.get("presence_penalty", 0) + body.get("frequency_penalty", 0) * answer.count(
            token
        )
    return logits


def _pick(logits: dict[int, float], body: Json, chance: random.Random) -> int:
    ranked = sorted(logits, key=logits.__getitem__, reverse=True)[: body.get("top_k") or None]
    if not body.get("temperature"):
        return ranked[0]
    weights = [math.exp((logits[token] - logits[ranked[0]]) / body["temperature"]) for token in ranked]
    weights = [weight for weight in weights if weight >= body.get("min_p", 0)]
    room = body.get("top_p", 1) * sum(weights)
    kept = []
    for weight in weights:
        if room > 0:
            kept.append(weight)
        room -= weight
    return chance.choices(ranked[: len(kept)], kept)[0]


def refusal(body: Json, prompt: Sequence[int]) -> str:
    """Return why vLLM would refuse the options, or "" if it would not."""
    tokens = [*prompt, *(body.get("allowed_token_ids") or ()), *map(int, body.get("logit_bias") or ())]
    length = body.get("max_tokens", 16)
    valid = {
        "token": max(tokens, default=0) <= 0x10FFFF,
        "temperature": body.get("temperature", 0) >= 0,
        "top_p": body.get("top_p", 1) > 0,
        "repetition_penalty": body.get("repetition_penalty", 1) > 0,
        "max_tokens": isinstance(length, int) and body.get("min_tokens", 0) <= length,
        "n": body.get("n", 1) > 0,
        "logprobs": (body.get("logprobs") or 0) <= len(VOCABULARY),
        "stop": body.get("stop") != [""],
    }
    return next((f"Invalid {name}." for name, is_valid in valid.items() if not is_valid), "")


def _hash(context: Sequence[int], weights: int = 0) -> int:
    return zlib.crc32(repr(list(context[-_WINDOW:])).encode(), weights)
