"""Request options that a server could ignore in silence: each must have its documented effect."""

from collections.abc import Iterator
from functools import partial

from harness.checks import text
from harness.checks.client import Tokens
from harness.checks.traffic import ValidRequest, answers_of, send_all
from harness.checks.workloads import SINGLE_PROMPT, Workloads
from harness.errors import Findings
from harness.features.requests import PLAIN_SAMPLING, is_left_out
from harness.matrix.features import Features
from harness.services.completions import CHAT, COMPLETIONS, Json, complete
from harness.services.errors import RequestFailed
from harness.services.threads import at_once

_LENGTH = 24
_BUDGETS = (3, 6, 9)
_QUESTION = {"role": "user", "content": SINGLE_PROMPT}


def check_options(workloads: Workloads, measured: Json) -> None:
    """Check banned words, thinking budgets, and the options that shape a prompt or an answer."""
    findings = [*_ignored_in_completions(workloads), *_overrun_budgets(workloads, measured)]
    if workloads.has_chat:
        findings += [*_ignored_in_chat(workloads), *_banned_words(workloads, measured)]
    if findings:
        raise Findings(findings)


def _ask(workloads: Workloads, path: str, **options: object) -> Json:
    body = {**PLAIN_SAMPLING, "ignore_eos": True, "return_token_ids": True, **options}
    return complete(workloads.server, path, body, workloads.ranks[0])


def _ignored_in_completions(workloads: Workloads) -> Iterator[str]:
    ask = partial(_ask, workloads, COMPLETIONS, max_tokens=1)
    prompt = workloads.excerpt(0, 12)
    kept = tuple(ask(prompt=prompt, truncate_prompt_tokens=5)["choices"][0]["prompt_token_ids"])
    if kept != prompt[-5:]:
        yield f"`truncate_prompt_tokens` 5 must keep the end of {prompt}, and kept {kept}."
    bare = tuple(ask(prompt=SINGLE_PROMPT, add_special_tokens=False)["choices"][0]["prompt_token_ids"])
    if bare != workloads.client.tokenize_piece(SINGLE_PROMPT):
        yield f"With `add_special_tokens` false, the prompt {bare} is not the one that /tokenize gives."


def _ignored_in_chat(workloads: Workloads) -> Iterator[str]:
    ask = partial(_ask, workloads, CHAT, messages=[_QUESTION], max_completion_tokens=3)
    count = ask()["usage"]["completion_tokens"]
    if count != 3:
        yield f"`max_completion_tokens` 3 gave {count} tokens."
    name = ask(request_id="anna-1")["id"]
    if "-anna-1" not in name and not workloads.server.case.roles:  # a pair's proxy names requests itself
        yield f"`request_id` 'anna-1' gave a reply with the id {name!r}."
    begun = [_QUESTION, {"role": "assistant", "content": "It is"}]
    try:
        reply = ask(messages=begun, continue_final_message=True, add_generation_prompt=False)
    except RequestFailed as refusal:
        if refusal.status >= 500:
            raise
        return  # some chat templates cannot leave a message open
    prompt = workloads.client.detokenize(reply["prompt_token_ids"])
    if not prompt.rstrip().endswith("It is"):
        yield f"`continue_final_message` must leave 'It is' open, and the prompt is {prompt!r}."


def _banned_words(workloads: Workloads, measured: Json) -> Iterator[str]:
    """Ban words of several tokens that the model would write, so that drafts hold them too."""
    client, rank = workloads.client, workloads.ranks[0]
    speculates = "speculation" in workloads.server.capabilities
    if speculates and is_left_out(workloads, measured, "bad_words_in_drafts"):
        return
    plain = [ValidRequest("free", one, {"max_tokens": _LENGTH}, rank) for one in text.openings(4)]
    requests, banned = [], []
    for reply in send_all(client, plain):
        tokens = reply.answers[0].tokens
        runs = [tokens[start : start + 2 + start % 2] for start in range(1, len(tokens) - 3)]
        words = at_once([partial(_as_word, workloads, run) for run in runs])
        for word, run in [pair for pair in zip(words, runs, strict=True) if pair[0]][:4]:
            options = {"max_tokens": _LENGTH, "bad_words": [word]}
            requests.append(ValidRequest("a word of its own answer", reply.request.prompt, options, rank))
            banned.append(run)
    replies = send_all(client, requests)
    # With so few tokens to choose from, the word comes up often. One mask at a time suits every release.
    for word in ("zqxj", "Q7#"):
        run = workloads.client.tokenize_piece(word)
        if len(set(run)) > 1:
            confined: Json = {"max_tokens": 2 * _LENGTH, "bad_words": [word], "allowed_token_ids": run}
            request = ValidRequest("few tokens", SINGLE_PROMPT, confined | {"temperature": 2}, rank)
            replies += send_all(client, [request] * 4)  # vLLM 0.11 drops the ban if `n` is above 1
            banned += [run] * 4
    measured["banned words"] = len(banned)
    for reply, run in zip(replies, banned, strict=True):
        for answer in reply.answers:
            if any(answer.tokens[at : at + len(run)] == run for at in range(len(answer.tokens))):
                yield f"Request {reply.request} got {answer.tokens}, which has the banned {run}."
                return


def _as_word(workloads: Workloads, run: Tokens) -> str:
    """Return the word for which vLLM bans exactly these tokens, or "" if there is none."""
    word = workloads.client.detokenize(run).lstrip()
    if not word:
        return ""
    bare, spaced = workloads.client.tokenize_piece(word), workloads.client.tokenize_piece(f" {word}")
    if run == bare or (run == spaced and len(spaced) == len(bare) and spaced[0] != bare[0]):
        return word
    return ""


def _overrun_budgets(workloads: Workloads, measured: Json) -> Iterator[str]:
    case = workloads.server.case
    if not Features(case).reasoning or is_left_out(workloads, measured, "thinking_budget"):
        return
    marks = workloads.client.tokenize_piece("<think>") + workloads.client.tokenize_piece("</think>")
    if len(marks) != 2 or "reasoning-config" in case.serve:
        measured["thinking_budget"] = "left out: reasoning is not marked by <think> and </think>"
        return
    # The prompt has begun to think, so that any model goes on with it.
    prompt = workloads.excerpt(0, 8) + marks[:1] + workloads.excerpt(8, 1)
    requests = []
    for budget in _BUDGETS:
        options = {"max_tokens": _LENGTH, "thinking_token_budget": budget}
        requests.append(ValidRequest("a thinking budget", prompt, options, workloads.ranks[0]))
    for budget, answer in zip(_BUDGETS, answers_of(send_all(workloads.client, requests)), strict=True):
        if marks[1] not in answer.tokens[: budget + 1]:
            yield f"`thinking_token_budget` {budget} must force </think> ({marks[1]}). Got {answer.tokens}."
