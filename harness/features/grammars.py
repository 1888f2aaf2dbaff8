"""Structured output: each answer keeps to its own grammar, in a batch with other grammars and with none."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from harness.checks import text
from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.errors import require
from harness.features.requests import PLAIN_SAMPLING, beside, is_left_out
from harness.matrix.features import Features
from harness.services import completions
from harness.services.completions import CHAT, COMPLETIONS, Json
from harness.services.errors import EngineFailed, RequestFailed
from harness.services.threads import at_once

_MOST_TOKENS = 28
_END_OF_REASONING = "</think>"


@dataclass(frozen=True)
class _Grammar:
    """The fields of a request that name a grammar, and how to tell that a text keeps to it."""

    request: Json
    is_whole: Callable[[str], object]
    may_be_cut: Callable[[str], object] = lambda text: False  # for an answer that ran out of tokens


def _regex(pattern: str) -> _Grammar:
    return _Grammar({"structured_outputs": {"regex": pattern}}, partial(re.fullmatch, pattern))


def _choice(*words: str) -> _Grammar:
    return _Grammar({"structured_outputs": {"choice": list(words)}}, lambda text: text in words)


def _object(key: str, *values: object) -> _Grammar:
    """JSON may hold any amount of white space, and a model that was not trained may never get past it."""
    schema = {
        "type": "object",
        "properties": {key: {"enum": list(values)}},
        "required": [key],
        "additionalProperties": False,
    }
    valid = [_squeeze(json.dumps({key: value})) for value in values]
    return _Grammar(
        {"structured_outputs": {"json": schema}},  # vLLM 0.11 ignores `response_format` in a completion
        lambda text: _squeeze(text) in valid,
        lambda text: any(one.startswith(_squeeze(text)) for one in valid),
    )


def _squeeze(text: str) -> str:
    return re.sub(r"\s", "", text)


# They share few tokens, so that a neighbour's mask shows. They end in turn, so that rows of the batch move.
_GRAMMARS = (
    _choice("yes", "no"),
    _regex("[A-F]{3}-[0-4]{2}"),
    _regex("[5-9]{8}"),
    _regex("([G-M]:){5}"),
    _object("N", 17, 42),
    _regex("([0-4][+]){7}"),
    _regex("([P-Z][5-9]){8}"),
    _choice("#1;#2;#3;#4;#5;#6", "%9;%8;%7;%6;%5;%4"),
)

_DIGITS = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
_TAG = {"begin": "<n>", "schema": {"enum": [17]}, "end": "</n>"}
_OTHER_KINDS = (
    _Grammar(
        {"structured_outputs": {"grammar": 'root ::= "x=" ("1" | "2")'}}, partial(re.fullmatch, "x=[12]")
    ),
    _Grammar(
        {"structured_outputs": {"json": _DIGITS}},
        lambda text: re.fullmatch(r"\[[12],[12]]", _squeeze(text)),
        lambda text: re.fullmatch(r"(\[([12](,([12]]?)?)?)?)?", _squeeze(text)),
    ),
    _Grammar(
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [17]}}}},
        lambda text: _squeeze(text) == "17",
        lambda text: "17".startswith(_squeeze(text)),
    ),
    _Grammar(
        {"response_format": {"type": "json_object"}},
        lambda text: re.fullmatch(r"\{.*}|\[.*]", _squeeze(text)),
        lambda text: _squeeze(text)[:1] in "{[",
    ),
    _Grammar(
        {"response_format": {"type": "structural_tag", "structures": [_TAG], "triggers": ["<n>"]}},
        lambda text: "<n>" not in text or "<n>17</n>" in _squeeze(text),
        lambda text: True,
    ),
)
# vLLM's `auto` gives these to another backend than xgrammar.
_RARE_SCHEMAS = (
    {"type": "array", "items": [{"type": "string"}]},
    {"type": "integer", "multipleOf": 7},
    {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True},
    {"type": "object", "patternProperties": {"^a$": {"type": "integer"}}},
)


def check_grammars(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check greedy and sampled answers under different grammars, and the free answers beside them."""
    client, rank = workloads.client, workloads.ranks[0]
    ending = _ending(workloads, oracle)
    if ending is None:
        return
    prompts = text.openings(len(_GRAMMARS))
    constrained = []
    for number, prompt in enumerate(prompts):
        constrained.append(partial(_ask, workloads, _GRAMMARS[number], prompt + ending, number % 3 == 2))
    free, answers = beside(partial(client.generate, prompts[:2], 16, rank), constrained)
    oracle.measured["answers"] = answers
    advice = "They have no grammar, and ran beside requests that have. Suspect a mask on the wrong row."
    oracle.require_consistent(client, free, "free answers", advice)


def check_grammar_kinds(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check the other kinds of grammar in turn and together, also after schemas for another backend."""
    ending = _ending(workloads, oracle)
    if ending is None:
        return
    prompt = text.openings(1)[0] + ending
    kinds: tuple[_Grammar, ...] = _OTHER_KINDS
    config = workloads.server.case.serve.get("structured-outputs-config")
    if isinstance(config, dict) and config.get("backend") in ("outlines", "lm-format-enforcer"):
        kinds = _OTHER_KINDS[1:2]  # they take few kinds
    elif ending or not workloads.has_chat:
        kinds = _OTHER_KINDS[:2]
        oracle.measured["response_format"] = "left out: it needs a chat without reasoning"
    calls = [partial(_ask, workloads, grammar, prompt, False) for grammar in kinds]
    oracle.measured["answers"] = [call() for call in calls]
    if not is_left_out(workloads, oracle.measured, "mixed_grammar_backends"):
        oracle.measured["rare schemas"] = [_try_schema(workloads, one, prompt) for one in _RARE_SCHEMAS]
    at_once(calls * 2)


def _try_schema(workloads: Workloads, schema: object, prompt: str) -> str:
    """Return what became of a schema that a server may refuse. One that dies of it raises `ServerFault`."""
    body = {"model": workloads.server.name, "prompt": prompt, "max_tokens": 4}
    try:
        workloads.server.post(
            COMPLETIONS, {**body, "structured_outputs": {"json": schema}}, rank=workloads.ranks[0]
        )
    except RequestFailed as refusal:
        return f"refused with HTTP {refusal.status}"
    return "answered"


def _ending(workloads: Workloads, oracle: LogprobComparator) -> str | None:
    """Return what a prompt must end with, as vLLM applies a grammar only after the reasoning, or None."""
    if not Features(workloads.server.case).reasoning:
        return ""
    if len(workloads.client.tokenize_piece(_END_OF_REASONING)) > 1:
        oracle.not_judged.append(f"structured output (the model's reasoning has no {_END_OF_REASONING})")
        return None
    return f"<think>{_END_OF_REASONING}"


def _ask(workloads: Workloads, grammar: _Grammar, prompt: str, is_random: bool) -> str:
    """Return an answer under a grammar, or fail if it does not keep to it."""
    body: Json = {**PLAIN_SAMPLING, "prompt": prompt, "max_tokens": _MOST_TOKENS, **grammar.request}
    if is_random:
        body |= {"temperature": 1, "n": 2}  # each of the two needs a state of its own
    path = COMPLETIONS
    if "response_format" in body:  # which /v1/completions ignores in vLLM 0.11
        path = CHAT
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    rule = json.dumps(grammar.request)
    advice = "Several grammars were in use: suspect which row gets which mask, if any."
    try:
        choices = completions.complete(workloads.server, path, body, workloads.ranks[0])["choices"]
    except RequestFailed as failure:
        if failure.status < 500 and not isinstance(failure, EngineFailed):
            raise
        raise AssertionError(
            f"The server gave up on a request with {rule}, as vLLM does if a token breaks it. {advice}"
        ) from None
    for choice in choices:
        answer, reason = _text(choice), choice["finish_reason"]
        require(
            grammar.is_whole(answer) if reason == "stop" else grammar.may_be_cut(answer),
            f"The answer {answer!r} (finish_reason '{reason}') breaks its grammar, {rule}. {advice}",
        )
    return _text(choices[0])


def _text(choice: Json) -> str:
    if "message" in choice:
        return str(choice["message"]["content"] or "")
    return str(choice["text"])
