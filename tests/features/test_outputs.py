"""The checks of structured output, tool calls and reasoning, on fake servers with faults planted in them."""

import json

import pytest

from harness.features.grammars import check_grammars
from harness.features.tools import check_parsers
from harness.services.errors import RequestFailed
from harness.testing import FakeServer, make_case

VALID = {
    "[A-F]{3}-[0-4]{2}": "ABC-01",
    "[5-9]{8}": "56789567",
    "([G-M]:){5}": "G:" * 5,
    "([0-4][+]){7}": "1+" * 7,
    "([P-Z][5-9]){8}": "P5" * 8,
}


class Constrained(FakeServer):
    json_answer = ('{ "N": 42}', "stop")
    regex_answer = staticmethod(VALID.get)

    def post(self, path, body=None, *, rank=None):
        rule = (body or {}).get("structured_outputs")
        if not rule:
            return super().post(path, body, rank=rank)
        text, reason = self.json_answer
        if "json" not in rule:
            text, reason = rule["choice"][0] if "choice" in rule else self.regex_answer(rule["regex"]), "stop"
        return {"choices": [{"index": 0, "text": text, "finish_reason": reason}]}


@pytest.mark.parametrize("answer", [('{ "N": 42}', "stop"), ('{\n\n  "N"   \n', "length")])
def test_valid_answers_pass_and_so_does_json_that_is_cut_in_white_space(answer):
    server = Constrained()
    server.json_answer = answer
    workloads, oracle = server.check_fixtures()
    check_grammars(workloads, oracle)
    assert answer[0] in oracle.measured["answers"]


def give_up(pattern):
    raise RequestFailed("/v1/completions", 500, "Internal server error")


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("regex_answer", give_up, "gave up on a request.*which row gets which mask"),
        ("regex_answer", lambda pattern: "56789567", "'56789567'.*breaks its grammar.*A-F"),
        ("json_answer", ('{"N":', "stop"), "breaks its grammar"),
        ("json_answer", ('{"M": ', "length"), "breaks its grammar"),
        ("logprob_error", lambda step: step.decode, "a mask on the wrong row"),
    ],
)
def test_a_wrong_mask_fails(name, fault, message):
    server = Constrained()
    setattr(server, name, fault)
    with pytest.raises(AssertionError, match=message):
        check_grammars(*server.check_fixtures())


def test_grammars_are_not_judged_if_the_end_of_reasoning_is_unknown():
    workloads, oracle = Constrained(make_case(serve={"reasoning-parser": "granite"})).check_fixtures()
    check_grammars(workloads, oracle)
    assert oracle.not_judged == ["structured output (the model's reasoning has no </think>)"]


ARGUMENTS = '{"city": "Oslo", "days": 3}'
CALL = f'<tool_call>{{"name": "get_weather", "arguments": {ARGUMENTS}}}</tool_call>'
PARSERS = {"enable-auto-tool-choice": True, "tool-call-parser": "hermes", "reasoning-parser": "qwen3"}


def calling(arguments, name="get_weather"):
    return {"tool_calls": [{"index": 0, "function": {"name": name, "arguments": arguments}}]}


class Parsing(FakeServer):
    def __init__(self):
        super().__init__(make_case(serve=PARSERS))
        self.raw = f"<think>Hm.</think>Wait.{CALL}"
        self.message = {"reasoning": "Hm.", "content": "Wait.\n", **calling(ARGUMENTS)}
        self.deltas = [{"reasoning_content": "Hm."}, {"content": "Wait."}, calling(ARGUMENTS[:9])]
        self.deltas.append(calling(ARGUMENTS[9:], name=None))
        self.finish_reason = "tool_calls"
        self.last_event = {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}

    def post(self, path, body=None, *, rank=None):
        if path != "/v1/chat/completions":
            return super().post(path, body, rank=rank)
        choice = {"index": 0, "message": self.message, "token_ids": self.tokenize(self.raw)}
        return {"choices": [{**choice, "finish_reason": self.finish_reason}]}

    def stream(self, path, body, *, rank=None):
        for delta in self.deltas:
            yield json.dumps({"choices": [{"delta": delta}]})
        yield json.dumps(self.last_event)
        yield "[DONE]"


def test_healthy_parsers_pass():
    workloads, oracle = Parsing().check_fixtures()
    check_parsers(workloads, oracle)
    assert oracle.measured["tool_choice auto"]["tool calls"] == [["get_weather", json.loads(ARGUMENTS)]]
    assert not oracle.not_judged


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda server: server.message.update(reasoning=None), "the reasoning parser made of it"),
        (lambda server: server.message.update(content=CALL, tool_calls=[]), r"made of it the calls \[\]"),
        (lambda server: server.message.update(calling(ARGUMENTS[:-1])), "the tool parser made of it"),
        (lambda server: setattr(server, "finish_reason", "stop"), "not 'tool_calls'"),
        (lambda server: server.deltas.pop(), "the same tokens give the tool calls"),
        (lambda server: server.deltas.pop(1), "give the content '' when streamed"),
        (lambda server: setattr(server, "last_event", {"error": "no"}), "broke off with no"),
    ],
)
def test_a_broken_parser_fails(fault, message):
    server = Parsing()
    fault(server)
    with pytest.raises(AssertionError, match=message):
        check_parsers(*server.check_fixtures())


def test_a_stream_of_other_tokens_is_not_judged():
    server = Parsing()
    server.deltas.pop(1)
    server.last_event["choices"][0]["token_ids"] = [1]
    workloads, oracle = server.check_fixtures()
    check_parsers(workloads, oracle)
    assert "tool_choice auto, streamed (rounding led to another answer)" in oracle.not_judged
