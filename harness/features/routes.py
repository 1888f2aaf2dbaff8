"""The API server's other routes take ordinary conversations, and agree with the chat route."""

from collections.abc import Iterator

from harness.checks.workloads import SINGLE_PROMPT, Workloads
from harness.errors import Findings
from harness.features.requests import is_left_out
from harness.matrix.features import Features
from harness.services.completions import CHAT, Json, complete
from harness.services.errors import EngineFailed, RequestFailed

_LENGTH = 4
_RULE = "Answer briefly."
_SYSTEM = {"role": "system", "content": _RULE}
_TURNS = [
    {"role": "user", "content": "Who sold the maps?"},
    {"role": "assistant", "content": "Anna did."},
    {"role": "user", "content": SINGLE_PROMPT},
]
_MESSAGES = "/v1/messages"
_COUNT = "/v1/messages/count_tokens"
_RESPONSES = "/v1/responses"
_LATE_SYSTEM = "a system message between turns"  # which a server may move to the front


def check_routes(workloads: Workloads, measured: Json) -> None:
    """Send one conversation to each route, in each of its spellings."""
    server = workloads.server
    if not workloads.has_chat or server.case.model.model_type == "gpt_oss":
        measured["routes"] = "left out: the model's chats are not made by a chat template"
        return
    body = {"messages": [_SYSTEM, *_TURNS], "max_tokens": _LENGTH, "temperature": 0, "return_token_ids": True}
    try:
        chat = complete(server, CHAT, body, workloads.ranks[0])
    except RequestFailed as refusal:
        if "System role not supported" not in refusal.body:  # as Gemma 2's template says
            raise
        measured["routes"] = "left out: the chat template takes no system message"
        return
    findings = []
    for path, name, request in _requests(workloads, measured):
        try:
            reply = server.post(path, {"model": server.name, **request}, rank=workloads.ranks[0])
        except EngineFailed:
            raise
        except RequestFailed as refusal:
            if refusal.status == 404:
                measured[path] = "left out: the server has no such route"
            else:
                findings.append(f"{path} refused a conversation with {name}: {refusal}")
            continue
        measured[path] = "asked"
        if name != _LATE_SYSTEM:
            for difference in _differences(workloads, path, reply, chat):
                findings.append(f"For a conversation with {name}, {path} {difference}.")
    if findings:
        raise Findings(findings)


def _in_parts(kind: str) -> list[Json]:
    return [*_TURNS[:2], {"role": "user", "content": [{"type": kind, "text": SINGLE_PROMPT}]}]


def _requests(workloads: Workloads, measured: Json) -> Iterator[tuple[str, str, Json]]:
    greedy = {"max_tokens": _LENGTH, "temperature": 0}
    yield "/tokenize", "a system message", {"messages": [_SYSTEM, *_TURNS]}
    yield "/tokenize", "content parts", {"messages": [_SYSTEM, *_in_parts("text")]}
    yield CHAT, "content parts", {"messages": [_SYSTEM, *_in_parts("text")], **greedy}

    spellings: dict[str, Json] = {
        "`system`": {"system": _RULE, "messages": _TURNS},
        "content parts": {"system": [{"type": "text", "text": _RULE}], "messages": _in_parts("text")},
    }
    if not is_left_out(workloads, measured, "inline_system"):
        spellings["a system message"] = {"messages": [_SYSTEM, *_TURNS]}
        spellings[_LATE_SYSTEM] = {"messages": [*_TURNS[:2], _SYSTEM, _TURNS[2]]}
    for name, spelling in spellings.items():
        yield _MESSAGES, name, spelling | greedy
        yield _COUNT, name, spelling

    greedy = {"max_output_tokens": _LENGTH, "temperature": 0, "store": False}
    yield _RESPONSES, "`instructions`", {"instructions": _RULE, "input": _TURNS, **greedy}
    yield _RESPONSES, "content parts", {"input": [_SYSTEM, *_in_parts("input_text")], **greedy}


def _differences(workloads: Workloads, path: str, reply: Json, chat: Json) -> Iterator[str]:
    prompt = chat["prompt_token_ids"]
    if path == "/tokenize":
        if (reply["tokens"], reply["count"]) != (prompt, len(prompt)):
            yield f"gives {reply['count']} tokens, {reply['tokens']}, and chat reads {prompt}"
        return
    usage = reply.get("usage", reply)
    # Anthropic's format counts cached tokens apart.
    names = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    count = sum(usage.get(name) or 0 for name in names)
    if count != len(prompt):
        yield f"counts {count} prompt tokens, and chat {len(prompt)}"
    case = workloads.server.case
    # Rounding may change an answer, and parsers split it differently on each route.
    is_exact = workloads.server.engine.precision(case) == "float32" and not Features(case).reasoning
    if path != _COUNT and is_exact and _text(reply) != _text(chat):
        yield f"answers {_text(reply)!r}, and chat {_text(chat)!r}"


def _text(reply: Json) -> str:
    if "choices" in reply:
        return str(reply["choices"][0]["message"]["content"] or "").strip()
    parts: list[Json] = []
    for message in reply.get("output", [reply]):
        parts += message.get("content") or []
    return "".join(part.get("text") or "" for part in parts).strip()
