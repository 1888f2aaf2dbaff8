"""Replies have the fields and the counts of the OpenAI format, whole and streamed."""

import uuid
from collections.abc import Iterator

from harness.checks.workloads import SINGLE_PROMPT, Workloads
from harness.errors import Findings
from harness.features.requests import PLAIN_SAMPLING, is_left_out
from harness.matrix.features import Features
from harness.services.completions import CHAT, COMPLETIONS, Json

_LENGTH = 4
_CHOICES = 2
_TOP = 2
_OBJECTS = {
    (COMPLETIONS, False): "text_completion",
    (COMPLETIONS, True): "text_completion",
    (CHAT, False): "chat.completion",
    (CHAT, True): "chat.completion.chunk",
}


def check_replies(workloads: Workloads, measured: Json) -> None:
    """Check a completion and a chat of two choices each, whole and streamed."""
    server, rank = workloads.server, workloads.ranks[0]
    prompts: dict[str, Json] = {COMPLETIONS: {"prompt": SINGLE_PROMPT}}
    if workloads.has_chat:
        prompts[CHAT] = {"messages": [{"role": "user", "content": SINGLE_PROMPT}]}
    has_logprobs = "logprobs" in server.capabilities
    if has_logprobs and CHAT in prompts:
        prompts[CHAT] |= {"logprobs": True, "top_logprobs": _TOP}
    findings = []
    for path, prompt in prompts.items():
        for streamed in (False, True):
            body = {"model": server.name, **prompt, **PLAIN_SAMPLING, "temperature": 1, "n": _CHOICES}
            body |= {"max_tokens": _LENGTH, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
            if streamed:
                body |= {"stream": True, "stream_options": {"include_usage": True}}
                chunks = list(workloads.client.chunks(path, body, rank))
            else:
                chunks = [server.post(path, body, rank=rank)]
            problems = [*_wrong_frame(workloads, chunks, _OBJECTS[path, streamed])]
            problems += _wrong_usage(workloads, measured, chunks[-1].get("usage") or {})
            for index in range(_CHOICES):
                pieces = [one for chunk in chunks for one in chunk["choices"] if one["index"] == index]
                problems += _wrong_choice(workloads, measured, path, pieces)
            subject = f"The {'streamed' if streamed else 'whole'} reply of {path}"
            findings += [f"{subject} {problem}." for problem in dict.fromkeys(problems)]
    if findings:
        raise Findings(findings)


def _wrong_frame(workloads: Workloads, chunks: list[Json], kind: str) -> Iterator[str]:
    fields = {"model": workloads.server.name, "object": kind}
    if not workloads.server.case.roles:  # a pair's relay makes a request of each choice
        fields["id"] = chunks[0].get("id") or "an id"
    for field, expected in fields.items():
        for chunk in chunks:
            if chunk.get(field) != expected:
                yield f"has the `{field}` {chunk.get(field)!r}, not {expected!r}"
    if len(chunks) > 1 and chunks[-1]["choices"]:
        yield "does not end with an event that has `usage` and no choices"


def _wrong_usage(workloads: Workloads, measured: Json, usage: Json) -> Iterator[str]:
    prompt, answers = usage.get("prompt_tokens") or 0, _CHOICES * _LENGTH
    if not prompt or (usage.get("completion_tokens"), usage.get("total_tokens")) != (
        answers,
        prompt + answers,
    ):
        yield f"has {answers} tokens in its answers, and the `usage` {usage}"
    if not workloads.server.case.serve.get("enable-prompt-tokens-details"):
        return
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if cached is None and not is_left_out(workloads, measured, "zero_cached_tokens"):
        yield "has no `prompt_tokens_details.cached_tokens`, though `enable-prompt-tokens-details` is on"
    if not 0 <= (cached or 0) <= prompt:
        yield f"counts {cached} cached tokens in a prompt of {prompt}"


def _wrong_choice(workloads: Workloads, measured: Json, path: str, pieces: list[Json]) -> Iterator[str]:
    reasons = [piece["finish_reason"] for piece in pieces if piece.get("finish_reason")]
    if reasons != ["length"]:
        yield f"ends a choice with {reasons}, not once with 'length'"
    if path != CHAT or not pieces:
        return
    messages = [piece.get("message") or piece.get("delta") or {} for piece in pieces]
    if messages[0].get("role") != "assistant":
        yield f"begins a choice with the role {messages[0].get('role')!r}"
    has_empty_calls = any(message.get("tool_calls") == [] for message in messages)
    if has_empty_calls and not is_left_out(workloads, measured, "no_empty_tool_calls"):
        yield "has `tool_calls: []`, which clients take for a call. The field must be absent"
    features = Features(workloads.server.case)
    # A parser may hold tokens back, and their logprobs with them.
    if "logprobs" not in workloads.server.capabilities or features.reasoning or features.tools:
        return
    steps = [step for piece in pieces for step in (piece.get("logprobs") or {}).get("content") or ()]
    sizes = [len(step["top_logprobs"]) for step in steps]
    if sizes != [_TOP] * _LENGTH:
        yield f"lists {sizes} top logprobs for {_LENGTH} tokens, not {_TOP} for each"
    for step in steps:
        if step["logprob"] > 0 or step.get("bytes") is None:
            yield f"has a logprob above 0 or with no `bytes`: {step}"
