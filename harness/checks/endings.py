"""Checks that an answer ends where its options say, with the right text, and that bad requests are refused.

A bias or a mask keeps each answer to a few known tokens, so any model meets its stop strings.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.checks.client import Completion
from harness.checks.logprobs import LogprobComparator
from harness.checks.traffic import Reply, Streams, ValidRequest, answers_of, send_all
from harness.checks.workloads import SINGLE_PROMPT, Workloads
from harness.errors import Findings
from harness.services.completions import COMPLETIONS, Json
from harness.services.errors import RequestFailed
from harness.services.threads import at_once

_LENGTH = 6
_MIN_TOKENS = 3
_PROMPT = 4
_SPLIT_CHARACTERS = "𝄞龘"  # which few vocabularies hold as one token
_NO_TOKEN = 10**8
_FORCING_BIAS = 100  # the most that vLLM takes
_LESSER_BIAS = 85


@dataclass(frozen=True)
class _Ending:
    """How an answer ends."""

    tokens: int
    finish_reason: str | None
    stop_reason: str | int | None
    text: str

    def __str__(self) -> str:
        reasons = f"finish_reason {self.finish_reason!r}, stop_reason {self.stop_reason!r}"
        return f"{self.text!r} in {self.tokens} tokens ({reasons})"


def check_endings(workloads: Workloads, measured: dict[str, Any]) -> None:
    """Check EOS, stop tokens, stop strings and both limits of length, each streamed and whole."""
    server, eos = workloads.server, _eos_tokens(workloads)
    measured["EOS tokens"] = eos
    prompt, rank = workloads.excerpt(0, _PROMPT), workloads.ranks[0]
    requests = [
        ValidRequest(name, prompt, {"max_tokens": _LENGTH, **options}, rank)
        for name, options in _kinds(workloads, eos).items()
    ]
    # A parser may move a chat's text to other fields.
    if workloads.has_chat and not server.case.serve.get("reasoning-parser"):
        requests.append(replace(requests[0], name="a stop string in a chat", prompt=SINGLE_PROMPT))
    split = list(workloads.client.tokenize_piece(_SPLIT_CHARACTERS))
    options = {"allowed_token_ids": split, "temperature": 2, "seed": 0}
    unicode = [ValidRequest("parts of characters", prompt, {"max_tokens": _LENGTH, **options}, rank)]
    if "streaming" in server.capabilities:
        for group in (requests, unicode):
            group += [replace(one, options={**one.options, "stream": True}) for one in group]

    replies = _send_confined(workloads, requests + unicode)
    findings = []
    for reply in replies[: len(requests)]:
        if problem := next(_wrong_endings(workloads, reply, eos), None):
            findings.append(f"Request {reply.request} ended wrongly: {problem}.")
    whole, *others = answers_of(replies[len(requests) :])
    for streamed in others:
        if streamed.tokens == whole.tokens and streamed.text != whole.text:
            findings.append(f"Split characters read {streamed.text!r} streamed, and {whole.text!r} whole.")
    findings += _misplaced_choices(workloads)
    measured["answers"] = len(answers_of(replies))
    if findings:
        raise Findings(findings)


def _misplaced_choices(workloads: Workloads) -> list[str]:
    """Return a finding unless each choice of several prompts comes under its own index, with its echo."""
    server, rank = workloads.server, workloads.ranks[0]
    prompts = ["Anna sold", "Boris paid for"]
    body: Json = {"model": server.name, "prompt": prompts, "n": 2, "temperature": 1, "max_tokens": 1}
    # Without `logprobs`, `echo` needs no prompt logprobs.
    body |= {"echo": True, "stream": "streaming" in server.capabilities}
    if body["stream"]:
        chunks = list(workloads.client.chunks(COMPLETIONS, body, rank))
    else:
        chunks = [server.post(COMPLETIONS, body, rank=rank)]
    texts = dict.fromkeys(range(4), "")
    for chunk in chunks:
        for choice in chunk["choices"]:
            texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
    if len(texts) == 4 and all(prompts[index // 2] in text for index, text in texts.items()):
        return []
    return [f"Two choices of each of {prompts} were asked for with `echo`. By their index they read {texts}."]


def _send_confined(workloads: Workloads, requests: list[ValidRequest]) -> list[Reply]:
    """Send requests so that each can only get its `allowed_token_ids`, in as few batches as can be."""
    if "speculation" not in workloads.server.capabilities:
        replies = send_all(workloads.client, [_with_bias_for_mask(request) for request in requests])
        return [Reply(request, reply.answers) for request, reply in zip(requests, replies, strict=True)]
    # A server that speculates takes no bias.
    batches: dict[object, list[int]] = {}
    for index, request in enumerate(requests):
        mask = tuple(request.options["allowed_token_ids"])
        batches.setdefault(workloads.server.engine.mixes_token_masks or mask, []).append(index)
    by_index: dict[int, Reply] = {}
    for indices in batches.values():
        replies = send_all(workloads.client, [requests[index] for index in indices])
        by_index.update(zip(indices, replies, strict=True))
    return [by_index[index] for index in range(len(requests))]


def _with_bias_for_mask(request: ValidRequest) -> ValidRequest:
    options = dict(request.options)
    allowed = options.pop("allowed_token_ids")
    options["logit_bias"] = dict.fromkeys(allowed, _FORCING_BIAS)
    if "min_tokens" in options:  # the last one is the stop token, which the model should wish for
        options["logit_bias"] = {**dict.fromkeys(allowed, _LESSER_BIAS), allowed[-1]: _FORCING_BIAS}
    return replace(request, options=options)


def _kinds(workloads: Workloads, eos: list[int]) -> dict[str, Json]:
    words = workloads.words
    word = max(words, key=lambda token: len(words[token]))
    other = next(token for token in words if token != word)
    text = words[word]
    repeats = {"allowed_token_ids": [word]}
    spanning = text[-1] + text + text[0]  # it begins in the first token and ends in the third
    random = {"temperature": 1.5, "seed": 0, "n": 2}
    kinds: dict[str, Json] = {
        "a stop string": {**repeats, "stop": ["#", spanning]},
        "a stop string that is kept": {**repeats, "stop": spanning, "include_stop_str_in_output": True},
        "half a stop string": {**repeats, "stop": [text + text + "#"]},
        "a stop string before min_tokens": {**repeats, "stop": [text], "min_tokens": _MIN_TOKENS},
        "a stop string in the last token": {**repeats, "stop": [spanning], "max_tokens": 3},
        "a stop string in some choices": {**random, "allowed_token_ids": list(words), "stop": [text]},
        "a stop token": {**repeats, "stop_token_ids": [word]},
        "one token": {**repeats, "max_tokens": 1},
    }
    early = {**random, "min_tokens": _MIN_TOKENS}
    kinds["a stop token before min_tokens"] = {
        **early,
        "allowed_token_ids": [word, other],
        "stop_token_ids": [other],
    }
    for token in eos:
        kinds[f"EOS {token}"] = {"allowed_token_ids": [token], "ignore_eos": False}
    if eos:
        kinds["ignore_eos"] = {"allowed_token_ids": eos[:1], "max_tokens": 3}
        kinds["EOS as text"] = {**kinds["ignore_eos"], "skip_special_tokens": False, "max_tokens": 1}
        kinds["EOS before min_tokens"] = {
            **early,
            "n": 1,  # vLLM 0.11 does not tell the choices of a request which token is EOS
            "allowed_token_ids": [word, eos[0]],
            "ignore_eos": False,
        }
    return kinds


def _eos_tokens(workloads: Workloads) -> list[int]:
    """Return the tokenizer's EOS, and then those that the model's generation config adds."""
    server = workloads.server
    tokens = []
    if name := _read_json(server.model_path / "tokenizer_config.json").get("eos_token"):
        text = name["content"] if isinstance(name, dict) else name
        tokens = list(workloads.client.tokenize_piece(text))
    if len(tokens) != 1:
        return []
    if not any("generation-config" in option for option in server.case.serve):
        more = _read_json(server.model_path / "generation_config.json").get("eos_token_id") or []
        tokens += more if isinstance(more, list) else [more]
    return list(dict.fromkeys(tokens))


def _read_json(file: Path) -> Json:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _wrong_endings(workloads: Workloads, reply: Reply, eos: list[int]) -> Iterator[str]:
    options = reply.request.settings
    stop_tokens = [*options.get("stop_token_ids", ()), *([] if options["ignore_eos"] else eos)]
    for answer in reply.answers:
        if not set(answer.tokens) <= set(options["allowed_token_ids"]):
            yield f"its tokens {answer.tokens} are not those that its bias or mask leaves"
        if set(answer.tokens[: options.get("min_tokens", 0)]) & set(stop_tokens):
            yield f"its tokens {answer.tokens} have a stop token before `min_tokens`"
        if options.get("skip_special_tokens") is False:
            if not answer.text:
                yield "it has no text, though `skip_special_tokens` is off"
            continue
        expected = _expected_ending(options, answer, workloads.words, stop_tokens, eos)
        seen = _Ending(len(answer.tokens), answer.finish_reason, answer.stop_reason, answer.text)
        if isinstance(expected.stop_reason, str) and "speculation" in workloads.server.capabilities:
            # vLLM 0.23 and older also return the drafts that were accepted after the stop string.
            seen = replace(seen, tokens=min(seen.tokens, expected.tokens))
        if expected.tokens == options["max_tokens"] and answer.tokens[-1] in stop_tokens:
            continue  # releases differ on which of the two reasons wins
        if seen != expected:
            yield f"it gave {seen}, and its own tokens call for {expected}"


def _expected_ending(
    options: Json, answer: Completion, words: dict[int, str], stop_tokens: list[int], eos: list[int]
) -> _Ending:
    """Return how an answer must end that begins with these tokens."""
    stops = options.get("stop", [])
    if isinstance(stops, str):
        stops = [stops]
    text = ""
    for count, token in enumerate(answer.tokens[: options["max_tokens"]], start=1):
        if token in stop_tokens:  # vLLM names every stop token but the tokenizer's own EOS
            return _Ending(count, "stop", None if token in eos[:1] else token, text)
        searched = len(text)
        text += words.get(token, "")  # EOS has no text
        for stop in stops:
            start = text.find(stop, max(0, searched - len(stop) + 1))
            if start >= 0 and count > options.get("min_tokens", 0):
                kept = stop if options.get("include_stop_str_in_output") else ""
                return _Ending(count, "stop", stop, text[:start] + kept)
    return _Ending(options["max_tokens"], "length", None, text)


def check_bad_requests(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check that each bad request gets a 4xx, while a good request beside them is answered rightly."""
    server, context = workloads.server, workloads.limits.max_model_len
    prompt = workloads.excerpt(0, _PROMPT)
    bad: dict[str, Json] = {
        "a prompt longer than the context": {"prompt": prompt[-1:] * (context + 1)},
        "a prompt that leaves no room for an answer": {"prompt": prompt[-1:] * context},
        "a token outside the vocabulary": {"prompt": [*prompt, _NO_TOKEN]},
        "an allowed token outside the vocabulary": {"allowed_token_ids": [_NO_TOKEN]},
        "a biased token outside the vocabulary": {"logit_bias": {_NO_TOKEN: 1}},
        "a negative temperature": {"temperature": -1},
        "a top_p of 0": {"temperature": 1, "top_p": 0},
        "a repetition_penalty of 0": {"repetition_penalty": 0},
        "a negative max_tokens": {"max_tokens": -1},
        "min_tokens above max_tokens": {"min_tokens": 3},
        "n of 0": {"n": 0},
        "more logprobs than the vocabulary has": {"logprobs": _NO_TOKEN},
        "an empty stop string": {"stop": [""]},
        "a text for a number": {"max_tokens": "many"},
        "an unknown model": {"model": "no-such-model"},
    }

    def problem_with(name: str) -> str:
        try:
            server.post(COMPLETIONS, {"model": server.name, "prompt": prompt, "max_tokens": 2, **bad[name]})
        except RequestFailed as refusal:
            if refusal.status < 500:
                return ""
            return f"A request with {name} must get a 4xx, but {refusal}"
        return f"A request with {name} must get a 4xx, but it was answered."

    options: Json = {"max_tokens": 3}
    if "logprobs" in server.capabilities:
        options["logprobs"] = 1
    good = ValidRequest("beside bad requests", prompt, options, workloads.ranks[0])
    neighbour = Streams(workloads.client, [good])
    findings = list(filter(None, at_once([partial(problem_with, name) for name in bad])))
    answers = answers_of(neighbour.replies())
    oracle.measured["bad requests"] = len(bad)
    if findings:
        raise Findings(findings)
    advice = "Suspect state that a refused request left behind."
    oracle.require_consistent(workloads.client, answers, "a request beside bad ones", advice)
