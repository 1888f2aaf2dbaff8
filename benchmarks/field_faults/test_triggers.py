"""Each report's own trigger, named after its fault. It must fail with the plant and pass without it."""

import contextlib
import itertools
import math
import re
import subprocess
from collections.abc import Callable
from typing import Any

import pytest
import requests

from harness.services.server import Server

TRIGGERS: dict[str, Callable[[Server], None]] = {}
_SECONDS = 15  # after which a request counts as hung
_ROUNDING = 0.25  # of a logprob, in bfloat16
_HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.check(order=5)
def test_trigger(server: Server) -> None:
    TRIGGERS[str(server.case.axes["fault"])](server)


def trigger(send: Callable[[Server], None]) -> None:
    TRIGGERS[send.__name__] = send


def post(server: Server, path: str, **body: Any) -> Any:
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        response = session.post(server.url + path, json={"model": server.name, **body}, timeout=_SECONDS)
    response.raise_for_status()
    return response.json()


def complete(server: Server, prompt: Any, **options: Any) -> Any:
    """Return the choices. They are greedy unless the options say otherwise."""
    defaults = {"max_tokens": 16, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return post(server, "/v1/completions", prompt=prompt, **defaults | options)["choices"]


def chat(server: Server, **options: Any) -> Any:
    defaults = {"messages": _HELLO, "max_tokens": 8, "temperature": 0}
    return post(server, "/v1/chat/completions", **defaults | options)


def tokens(count: int, start: int = 0) -> list[int]:
    return [10 + (start + place * place) % 700 for place in range(count)]


def metric(server: Server, name: str) -> float:
    return sum(map(float, re.findall(rf"(?m)^vllm:{name}{{.*}} (\S+)$", server.get("/metrics"))))


def fill_context(server: Server) -> None:
    context = server.get("/v1/models")["data"][0]["max_model_len"]
    complete(server, tokens(context - 12), max_tokens=12)
    complete(server, "Hello")


def ask_for_json(server: Server, schema: dict[str, Any]) -> None:
    chat(server, response_format={"type": "json_schema", "json_schema": {"name": "it", "schema": schema}})


def read_logprobs(server: Server, prompt: list[int]) -> Any:
    """Return the logprob of each token of the prompt but the first."""
    [choice] = complete(server, prompt, logprobs=0, echo=True, max_tokens=1)
    return choice["logprobs"]["token_logprobs"][1:-1]


def assert_decode_agrees_with_prefill(server: Server, *prompts: list[int]) -> None:
    for prompt, choice in zip(prompts, complete(server, prompts, logprobs=0), strict=True):
        expected = read_logprobs(server, prompt + choice["token_ids"])[len(prompt) - 1 :]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=_ROUNDING)


@trigger
def bad_words_offset(server: Server) -> None:
    [free] = complete(server, "Hello", max_tokens=40)
    for pair in itertools.pairwise(free["token_ids"]):
        word = post(server, "/detokenize", tokens=pair)["prompt"]
        if " " not in word and tuple(post(server, "/tokenize", prompt=word)["tokens"]) == pair:
            [limited] = complete(server, "Hello", max_tokens=40, bad_words=[word])
            assert pair not in itertools.pairwise(limited["token_ids"]), f"{word!r} was generated"


@trigger
def drafts_always_accepted(server: Server) -> None:
    complete(server, "Hello", max_tokens=60, temperature=1.5, seed=0)
    accepted = metric(server, "spec_decode_num_accepted_tokens_total")
    assert accepted < 0.8 * metric(server, "spec_decode_num_draft_tokens_total")


@trigger
def thinking_budget_ignored(server: Server) -> None:
    [end] = post(server, "/tokenize", prompt="</think>")["tokens"]
    thinking = [*_HELLO, {"role": "assistant", "content": "<think>"}]
    options = {"add_generation_prompt": False, "continue_final_message": True, "return_token_ids": True}
    answer = chat(server, messages=thinking, thinking_token_budget=3, logit_bias={end: -100}, **options)
    assert end in answer["choices"][0]["token_ids"][:5]


@trigger
def expert_loaders_lost(server: Server) -> None:
    server.post("/sleep?level=2")
    server.post("/wake_up?tags=weights")
    for call in server.engine.reload_calls(server.case, server.model_path):
        server.post("/collective_rpc", call)
    server.post("/wake_up?tags=kv_cache")


@trigger
def mixed_grammar_backends(server: Server) -> None:
    ask_for_json(server, {"type": "object"})
    with contextlib.suppress(requests.HTTPError):  # a refusal is fine
        ask_for_json(server, {"type": "array", "items": [{"type": "string"}]})
    complete(server, "Hello")


@trigger
def block_table_overflow(server: Server) -> None:
    fill_context(server)


@trigger
def reasoning_usage_error(server: Server) -> None:
    chat(server)


@trigger
def grammar_never_scheduled(server: Server) -> None:
    ask_for_json(server, {"type": "object"})


@trigger
def inline_system_refused(server: Server) -> None:
    post(server, "/v1/messages", messages=[*_HELLO, {"role": "system", "content": "Be brief"}], max_tokens=4)


@trigger
def drafter_skipped_on_one_rank(server: Server) -> None:
    fill_context(server)


@trigger
def sampling_without_top_k(server: Server) -> None:
    complete(server, "Hello", temperature=1)


@trigger
def zero_cached_tokens_omitted(server: Server) -> None:
    assert chat(server)["usage"].get("prompt_tokens_details") is not None


@trigger
def empty_tool_calls(server: Server) -> None:
    assert chat(server)["choices"][0]["message"].get("tool_calls") != []


@trigger
def drafter_past_its_length(server: Server) -> None:
    fill_context(server)


@trigger
def window_ignored_in_prefill(server: Server) -> None:
    assert_decode_agrees_with_prefill(server, tokens(300))


def beside_a_long_request(server: Server, send: Callable[[], Any], **options: Any) -> Any:
    """Send while another request is being decoded, and return what `send` does."""
    body = {"model": server.name, "prompt": "Hello", "max_tokens": 400, "ignore_eos": True, "stream": True}
    events = server.stream("/v1/completions", body | options)
    next(events)
    answer = send()
    list(events)
    return answer


def assert_sampling_is_fair(server: Server) -> None:
    """With `top_k` 2, the likelier token must come as often as the logprobs say."""
    surplus = variance = 0.0
    options = {"temperature": 1, "top_k": 2, "logprobs": 2, "return_tokens_as_token_ids": True}
    for choice in complete(server, "Hello", n=16, max_tokens=60, seed=0, **options):
        steps = choice["logprobs"]
        for chosen, top in zip(steps["token_logprobs"], steps["top_logprobs"], strict=True):
            first, second = sorted(top.values(), reverse=True)[:2]
            assert chosen >= second, "a token outside top_k was drawn"
            chance = 1 / (1 + math.exp(second - first))
            surplus += (chosen == first) - chance
            variance += chance * (1 - chance)
    assert abs(surplus) < 4 * math.sqrt(variance)


def assert_agrees_with_transformers(server: Server) -> None:
    prompt = tokens(20)
    code = (
        "import torch, transformers;"
        f"model = transformers.AutoModelForCausalLM.from_pretrained({str(server.model_path)!r});"
        f"logprobs = model(torch.tensor([{prompt}])).logits[0].log_softmax(-1);"
        f"print(*logprobs[range({len(prompt) - 1}), {prompt[1:]}].tolist())"
    )
    printed = subprocess.check_output([server.engine.python, "-I", "-c", code], timeout=120)
    expected = [float(number) for number in printed.split()]
    assert read_logprobs(server, prompt) == pytest.approx(expected, abs=_ROUNDING)


@trigger
def forced_tool_without_content(server: Server) -> None:
    tool = {"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}
    chat(server, tools=[tool], tool_choice={"type": "function", "function": {"name": "now"}}, max_tokens=3)


@trigger
def short_and_long_prompts(server: Server) -> None:
    for start in range(8):  # they do not always share a step
        complete(server, [tokens(20, start), tokens(20, start + 9), tokens(2)], max_tokens=1)


@trigger
def penalties_miss_the_output(server: Server) -> None:
    [choice] = complete(server, "Hello", max_tokens=200, repetition_penalty=100)
    assert len(set(choice["token_ids"])) == 200


@trigger
def drafts_verified_as_a_block(server: Server) -> None:
    assert_sampling_is_fair(server)


@trigger
def only_short_prompts(server: Server) -> None:
    complete(server, tokens(2))


@trigger
def logprobs_under_speculation(server: Server) -> None:
    complete(server, "Hello", logprobs=1)


@trigger
def one_draft_in_a_wide_batch(server: Server) -> None:
    complete(server, [tokens(4, start) for start in range(56)], max_tokens=40)


@trigger
def softmax_twice(server: Server) -> None:
    assert_sampling_is_fair(server)


@trigger
def logits_taken_for_probabilities(server: Server) -> None:
    assert_sampling_is_fair(server)


@trigger
def window_output_not_written(server: Server) -> None:
    assert_decode_agrees_with_prefill(server, tokens(20))


@trigger
def grammar_in_a_mixed_batch(server: Server) -> None:
    ask_for_json(server, {"type": "object"})  # compiles the grammar
    beside_a_long_request(server, lambda: ask_for_json(server, {"type": "object"}))


@trigger
def greedy_taken_for_random(server: Server) -> None:
    alone = complete(server, tokens(20))
    assert beside_a_long_request(server, lambda: complete(server, tokens(20)), temperature=1) == alone


@trigger
def experts_reduced_twice(server: Server) -> None:
    assert_agrees_with_transformers(server)


@trigger
def hybrid_slots_overwritten(server: Server) -> None:
    assert_agrees_with_transformers(server)


@trigger
def drafts_beside_a_prefill(server: Server) -> None:
    beside_a_long_request(server, lambda: complete(server, tokens(20)))
