"""The checks of options, routes and replies, on fake servers with faults planted in them."""

import json

import pytest

from harness.features.grammars import check_grammar_kinds
from harness.features.options import check_options
from harness.features.replies import check_replies
from harness.features.routes import check_routes
from harness.services.completions import CHAT, COMPLETIONS
from harness.services.errors import RequestFailed
from harness.testing import FakeServer, make_case

THINK = {"<think>": 1000, "</think>": 1001}


class Api(FakeServer):
    """Counts upwards in every answer, and has one token for each character."""

    ignored = ""  # an option that has no effect

    def __init__(self, **serve):
        super().__init__(make_case(serve={"enable-prompt-tokens-details": True, **serve}))
        self.change = lambda path, body, reply: None

    def post(self, path, body=None, *, rank=None):
        if path == "/collective_rpc":
            return super().post(path, body, rank=rank)
        body = {key: value for key, value in body.items() if key != self.ignored}
        reply = self.answer(path, body)
        self.change(path, body, reply)
        return reply

    def read(self, body):
        prompt = body.get("prompt")
        if prompt is None:
            messages = [{"content": body.get("system") or body.get("instructions") or ""}]
            prompt = ""
            for message in messages + (body.get("messages") or body["input"]):
                content = message["content"]
                prompt += content if isinstance(content, str) else content[0]["text"]
            prompt += "" if body.get("continue_final_message") else ">"
        if isinstance(prompt, str):
            start = [1] * body.get("add_special_tokens", True)
            prompt = start + ([THINK[prompt]] if prompt in THINK else [*map(ord, prompt)])
        return list(prompt[-body.get("truncate_prompt_tokens", 0) :])

    def answer(self, path, body):
        if path == "/detokenize":
            return {"prompt": "".join(map(chr, body["tokens"]))}
        prompt = self.read(body)
        length = body.get("max_completion_tokens") or body.get("max_tokens", 4)
        tokens = [48 + at + at * ("bad_words" in body) for at in range(length)]
        if "thinking_token_budget" in body:
            tokens[body["thinking_token_budget"]] = THINK["</think>"]
        if path not in (CHAT, COMPLETIONS):
            return {"tokens": prompt, "count": len(prompt), "input_tokens": len(prompt)} | {
                "content": [{"text": "Paris"}]
            }
        step = {"token": "a", "logprob": -1, "bytes": [97]}
        choice = {"finish_reason": "length", "token_ids": tokens, "prompt_token_ids": prompt, "text": ""}
        choice["message"] = {"role": "assistant", "content": "Paris"}
        if body.get("logprobs"):
            choice["logprobs"] = {"content": [{**step, "top_logprobs": [step] * 2}] * length}
        choices = [{**choice, "index": index} for index in range(body.get("n", 1))]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": length * len(choices)}
        usage |= {"total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": 0}}
        kind = "chat.completion" + ".chunk" * body.get("stream", False) if path == CHAT else "text_completion"
        frame = {"id": f"chat-{body.get('request_id')}", "model": self.name, "object": kind}
        return {**frame, "choices": choices, "usage": usage, "prompt_token_ids": prompt}


@pytest.mark.parametrize("check", [check_options, check_routes, check_replies])
@pytest.mark.parametrize("serve", [{}, {"reasoning-parser": "qwen3"}])
def test_a_healthy_server_passes(check, serve):
    measured = {}
    check(Api(**serve).check_fixtures()[0], measured)
    assert "left out" not in str(measured)


@pytest.mark.parametrize(
    "option",
    [
        "bad_words",
        "thinking_token_budget",
        "truncate_prompt_tokens",
        "max_completion_tokens",
        "request_id",
        "continue_final_message",
    ],
)
def test_an_ignored_option_fails(option):
    server = Api(**{"reasoning-parser": "qwen3"})
    server.ignored = option
    with pytest.raises(AssertionError, match=option.replace("bad_words", "has the banned")):
        check_options(server.check_fixtures()[0], {})


def test_what_a_release_lacks_is_left_out():
    server, measured = Api(**{"reasoning-parser": "qwen3"}), {}
    server.ignored = "thinking_token_budget"
    server.engine.lacks = lambda feature: feature == "thinking_budget"
    check_options(server.check_fixtures()[0], measured)
    assert measured["thinking_budget"].startswith("left out")


def refusing(route, status):
    def change(path, body, reply):
        if path == route:
            raise RequestFailed(path, status, "no")

    return change


def changing(route, **fields):
    return lambda path, body, reply: path == route and reply.update(fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (refusing("/v1/messages", 400), "/v1/messages refused a conversation with a system message"),
        (changing("/v1/responses", input_tokens=3), "/v1/responses counts 3 prompt tokens"),
        (changing("/v1/messages", content=[]), "answers '', and chat 'Paris'"),
        (changing("/tokenize", count=0), "/tokenize gives 0 tokens"),
    ],
)
def test_a_route_that_differs_from_chat_fails(change, message):
    server = Api()
    server.change = change
    with pytest.raises(AssertionError, match=message):
        check_routes(server.check_fixtures()[0], {})


def test_a_missing_route_is_left_out():
    server, measured = Api(), {}
    server.change = refusing("/v1/messages", 404)
    check_routes(server.check_fixtures()[0], measured)
    assert measured["/v1/messages"].startswith("left out")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda reply: reply.update(model="other"), "has the `model` 'other'"),
        (lambda reply: reply["usage"].update(total_tokens=1), "and the `usage`"),
        (lambda reply: reply["usage"].pop("prompt_tokens_details"), "has no `prompt_tokens_details"),
        (lambda reply: reply["choices"].pop(), r"ends a choice with \[\]"),
        (lambda reply: reply["choices"][0]["message"].update(tool_calls=[]), "has `tool_calls: "),
        (lambda reply: reply["choices"][0]["message"].pop("role"), "with the role None"),
        (lambda reply: reply["choices"][0].pop("logprobs"), r"lists \[\] top logprobs"),
    ],
)
def test_a_malformed_reply_fails(fault, message):
    server = Api()
    server.change = lambda path, body, reply: path == CHAT and fault(reply)
    with pytest.raises(AssertionError, match=message):
        check_replies(server.check_fixtures()[0], {})


class Kinds(FakeServer):
    json_object = "{}"

    def post(self, path, body=None, *, rank=None):
        if path not in (CHAT, COMPLETIONS):
            return super().post(path, body, rank=rank)
        rule = json.dumps(body.get("structured_outputs") or body.get("response_format"))
        answers = {"root": "x=1", "maxItems": "[1, 2]", "json_object": self.json_object, "triggers": "Hello"}
        answers["json_schema"] = "17"
        for word, text in answers.items():
            if word in rule:
                return {"choices": [{"index": 0, "text": text, "finish_reason": "stop"}]}
        raise RequestFailed(path, 400, "This schema needs another backend.")


def test_a_rare_schema_may_be_refused_but_no_kind_of_grammar_ignored():
    server = Kinds()
    workloads, oracle = server.check_fixtures()
    check_grammar_kinds(workloads, oracle)
    assert set(oracle.measured["rare schemas"]) == {"refused with HTTP 400"}
    server.json_object = "Hello"
    with pytest.raises(AssertionError, match=r"breaks its grammar.*json_object"):
        check_grammar_kinds(workloads, oracle)
