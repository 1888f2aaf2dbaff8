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
from harness.features.requests import PLAIN_SAMPLING, beside
from harness.matrix.features import Features
from harness.services import completions
from harness.services.completions import COMPLETIONS, Json
from harness.services.errors import EngineFailed, RequestFailed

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


def check_grammars(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check greedy and sampled answers under different grammars, and the free answers beside them."""
    server, client, rank = workloads.server, workloads.client, workloads.ranks[0]
    ending = ""
    if Features(server.case).reasoning:  # vLLM applies a grammar only once the reasoning has ended
        ending = f"<think>{_END_OF_REASONING}"
        if len(completions.tokenize(server, {"prompt": _END_OF_REASONING, "add_special_tokens": False})) > 1:
            oracle.not_judged.append(f"structured output (the model's reasoning has no {_END_OF_REASONING})")
            return

    prompts = text.openings(len(_GRAMMARS))
    constrained = [partial(_ask, workloads, number, prompt + ending) for number, prompt in enumerate(prompts)]
    free, answers = beside(partial(client.generate, prompts[:2], 16, rank), constrained)
    oracle.measured["answers"] = answers
    advice = "They have no grammar, and ran beside requests that have. Suspect a mask on the wrong row."
    oracle.require_consistent(client, free, "free answers", advice)


def _ask(workloads: Workloads, number: int, prompt: str) -> str:
    """Return an answer under one of the grammars, or fail if it does not keep to it."""
    grammar = _GRAMMARS[number]
    body: Json = {**PLAIN_SAMPLING, "prompt": prompt, "max_tokens": _MOST_TOKENS, **grammar.request}
    if number % 3 == 2:
        body |= {"temperature": 1, "n": 2}  # each of the two needs a state of its own
    rule = json.dumps(grammar.request)
    advice = f"{len(_GRAMMARS)} grammars ran at once: suspect which row gets which mask, if any."
    try:
        choices = completions.complete(workloads.server, COMPLETIONS, body, workloads.ranks[0])["choices"]
    except RequestFailed as failure:
        if failure.status < 500 and not isinstance(failure, EngineFailed):
            raise
        raise AssertionError(
            f"The server gave up on a request with {rule}, as vLLM does if a token breaks it. {advice}"
        ) from None
    for choice in choices:
        answer, reason = choice["text"], choice["finish_reason"]
        require(
            grammar.is_whole(answer) if reason == "stop" else grammar.may_be_cut(answer),
            f"The answer {answer!r} (finish_reason '{reason}') breaks its grammar, {rule}. {advice}",
        )
    return str(choices[0]["text"])
