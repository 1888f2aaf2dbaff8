"""Tool calls and reasoning: the parsers take an answer apart, and alike when it is streamed."""

import json
import re
from dataclasses import dataclass, field
from functools import partial

from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.errors import require
from harness.features.requests import PLAIN_SAMPLING
from harness.matrix.features import Features
from harness.services import completions
from harness.services.completions import CHAT, Json
from harness.services.threads import at_once

_NAME = "get_weather"
_ARGUMENTS = {"city": "Oslo", "days": 3}
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo"]}, "days": {"type": "integer", "enum": [3]}},
    "required": list(_ARGUMENTS),
    "additionalProperties": False,
}
_FUNCTION = {"name": _NAME, "description": "Get the weather forecast for a city.", "parameters": _SCHEMA}
_QUESTION = "What is the weather in Oslo for the next 3 days?"
_MOST_TOKENS = 1024
_AUTO = "tool_choice auto"

_END_OF_REASONING = "</think>"
# The name and then an argument, with only markup between them: a call in any model's format.
_WRITTEN_CALL = re.compile(rf'{_NAME}["<>(\n].{{0,80}}city.{{0,40}}Oslo', re.DOTALL)


@dataclass
class _Reply:
    """A chat answer, from one message or from the deltas of a stream."""

    reasoning: str = ""
    content: str = ""
    calls: dict[int, list[str]] = field(default_factory=dict)  # by index: the name, and the arguments
    finish_reason: str | None = None
    tokens: list[int] = field(default_factory=list)

    def add(self, choice: Json, key: str) -> None:
        message = choice[key]
        self.reasoning += message.get("reasoning") or message.get("reasoning_content") or ""  # the older name
        self.content += message.get("content") or ""
        for index, call in enumerate(message.get("tool_calls") or ()):
            function = call.get("function") or {}
            parts = self.calls.setdefault(call.get("index", index), ["", ""])
            parts[0] += function.get("name") or ""
            parts[1] += function.get("arguments") or ""
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        self.tokens += choice.get("token_ids") or ()

    def parts(self) -> Json:
        """Return what a client acts on. Parsers differ in the white space that they keep around a part."""
        return {
            "reasoning": self.reasoning.strip(),
            "content": self.content.strip(),
            "tool calls": [[name, _parse(arguments)] for name, arguments in self.calls.values()],
            "finish_reason": self.finish_reason,
        }


def check_parsers(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check each kind of `tool_choice`, whole and streamed. All run at once, since parsers keep state."""
    features = Features(workloads.server.case)
    bodies = {"a reasoned answer": _body(workloads, None)}
    if features.tools:
        named = {"type": "function", "function": {"name": _NAME}}
        choices = {_AUTO: "auto", "tool_choice required": "required", "a named tool": named}
        bodies = {subject: _body(workloads, choice) for subject, choice in choices.items()}
    calls = []
    for body in bodies.values():
        calls += [partial(_ask, workloads, body), partial(_stream, workloads, body)]
    replies = at_once(calls)
    for subject, whole, streamed in zip(bodies, replies[::2], replies[1::2], strict=True):
        oracle.measured[subject] = whole.parts()
        if whole.finish_reason == "length":
            oracle.not_judged.append(f"{subject} (the model did not finish)")
            continue
        raw = workloads.client.detokenize(whole.tokens)
        if features.reasoning:
            _require_reasoning(oracle, subject, whole, raw)
        if features.tools:
            _require_call(oracle, subject, whole, raw, is_forced=subject != _AUTO)
        _require_same(oracle, subject, whole, streamed)


def _body(workloads: Workloads, tool_choice: object) -> Json:
    server = workloads.server
    body: Json = {"messages": [{"role": "user", "content": _QUESTION}]}
    if tool_choice:
        body["tools"] = [{"type": "function", "function": {**_FUNCTION, "strict": True}}]
    room = workloads.limits.max_model_len - len(completions.tokenize(server, body))
    if tool_choice:
        body["tool_choice"] = tool_choice
    return {**body, **PLAIN_SAMPLING, "max_tokens": min(_MOST_TOKENS, room // 2), "return_token_ids": True}


def _ask(workloads: Workloads, body: Json) -> _Reply:
    reply = _Reply()
    reply.add(completions.complete(workloads.server, CHAT, body, workloads.ranks[0])["choices"][0], "message")
    return reply


def _stream(workloads: Workloads, body: Json) -> _Reply:
    reply = _Reply()
    body = {**body, "model": workloads.server.name, "stream": True}
    for chunk in workloads.client.chunks(CHAT, body, workloads.ranks[0]):
        for choice in chunk["choices"]:
            reply.add(choice, "delta")
    return reply


def _require_reasoning(oracle: LogprobComparator, subject: str, reply: _Reply, raw: str) -> None:
    thought, ended, _ = raw.partition(_END_OF_REASONING)
    if not ended:
        if not reply.reasoning:
            oracle.not_judged.append(f"reasoning in {subject} (the model did none)")
        return
    expected = thought.rpartition("<think>")[2].strip()
    require(
        reply.reasoning.strip() == expected and _END_OF_REASONING not in reply.content,
        f"For {subject} the model wrote {raw!r}, and the reasoning parser made of it the reasoning "
        f"{reply.reasoning!r} and the content {reply.content!r}.",
    )


def _require_call(oracle: LogprobComparator, subject: str, reply: _Reply, raw: str, is_forced: bool) -> None:
    written = raw.rpartition(_END_OF_REASONING)[2]
    if not (is_forced or reply.calls or _WRITTEN_CALL.search(written)):
        oracle.not_judged.append(f"a call with {subject} (the model made none)")
        return
    calls = reply.parts()["tool calls"]
    # Left to itself a model may choose other arguments, or give a number as text.
    are_right = [name == _NAME and isinstance(given, dict) and "city" in given for name, given in calls]
    if is_forced:
        are_right = [call == [_NAME, _ARGUMENTS] for call in calls]
    require(
        calls and all(are_right) and "<tool_call>" not in reply.content,
        f"For {subject} the model wrote {written!r}, and the tool parser made of it the calls {calls} and "
        f"the content {reply.content!r}. Expected a call of {_NAME} with {_ARGUMENTS}.",
    )
    require(
        is_forced or reply.finish_reason == "tool_calls",
        f"With {subject} a tool was called, but finish_reason is '{reply.finish_reason}', not 'tool_calls'.",
    )


def _require_same(oracle: LogprobComparator, subject: str, whole: _Reply, streamed: _Reply) -> None:
    # Some releases leave out the tokens that a parser holds back. Any other token means another answer.
    remaining = iter(whole.tokens)
    if not all(token in remaining for token in streamed.tokens):
        oracle.not_judged.append(f"{subject}, streamed (rounding led to another answer)")
        return
    for part, expected in whole.parts().items():
        seen = streamed.parts()[part]
        require(
            seen == expected,
            f"For {subject}, the same tokens give the {part} {seen!r} when streamed and {expected!r} when "
            "not. Suspect the parser's streaming path.",
        )


def _parse(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
