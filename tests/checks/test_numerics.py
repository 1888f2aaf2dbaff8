import json

import pytest

from harness.checks import consistency
from harness.checks.client import MAX_PROMPT_LOGPROBS, Completion, CompletionClient
from harness.checks.logprobs import LogprobComparator, LogprobDiff, clamp_noise, noise_range
from harness.checks.reference import check_logprobs, check_samples, measure_noise, measure_reference
from harness.checks.workloads import Workloads
from harness.errors import HarnessError
from harness.services.errors import ServerFault
from harness.testing import FakeServer, make_case

LONG = {"max_model_len": 4096, "max_num_batched_tokens": 2048}


def fake(*, dp=1, pin=True, error=lambda step: 0, serve=None, **limits):
    server = FakeServer(make_case(parallel=f"dp{dp}", serve=serve), **limits)
    server.engine.honours_rank_pin = pin
    server.logprob_error = error
    return server


def judge(server, check, *more):
    """Run a check, and return what it measured."""
    workloads, oracle = server.check_fixtures()
    check(workloads, oracle, *more)
    return oracle.measured


def reference_for(**options):
    return measure_reference(Workloads(fake(**options)), "a healthy toy")


@pytest.mark.parametrize("options", [{}, LONG, {"max_model_len": 96}, {"dp": 2}, {"dp": 4, "pin": False}])
def test_a_healthy_server_passes_everything(options):
    server = fake(**options)
    for check in (
        consistency.check_single_requests,
        consistency.check_load,
        consistency.check_draining_batch,
        consistency.check_prefix_cache,
        consistency.check_long_prompts,
        consistency.check_chat_and_streaming,
    ):
        assert judge(server, check)
    assert judge(server, check_logprobs, reference_for())["reference"] == "a healthy toy"
    assert judge(server, check_samples, reference_for())


def test_a_decode_error_is_told_from_a_prefill_error():
    server = fake(error=lambda step: 0.01 * step.decode)
    with pytest.raises(AssertionError, match=r"a lone request differ .* decode steps look wrong"):
        judge(server, consistency.check_single_requests)


def test_a_long_context_is_judged_without_a_large_forced_pass():
    server = fake(error=lambda step: 0.5 * (step.position > 4000), **LONG)
    with pytest.raises(AssertionError, match="agree up to position 2001"):
        judge(server, check_logprobs, reference_for(**LONG))
    forced = [prompt for body in server.requests if body.get("echo") for prompt in body["prompt"]]
    assert max(map(len, forced)) == MAX_PROMPT_LOGPROBS


def test_a_decode_error_at_the_context_limit_is_caught():
    server = fake(error=lambda step: 0.01 * (step.decode and step.position > 4000), **LONG)
    with pytest.raises(AssertionError, match="4090 tokens of 4096"):
        judge(server, consistency.check_long_prompts)


def test_the_batch_drains_through_and_just_above_each_capture_size():
    answers = Workloads(fake(capture_sizes=[1, 2, 4, 8, 16, 24], max_num_seqs=20)).drain()
    running = {sum(len(answer.tokens) > step for answer in answers) for step in range(200)}
    assert running == {20, 17, 16, 9, 8, 5, 4, 3, 2, 1, 0}


@pytest.mark.parametrize("pin", [True, False])
def test_one_bad_rank_is_caught_with_or_without_a_pin(pin):
    assert judge(fake(dp=2, pin=pin), consistency.check_ranks_agree)
    server = fake(dp=2, pin=pin, error=lambda step: 0.01 * step.rank)
    with pytest.raises(AssertionError, match="one of them computes wrongly"):
        judge(server, consistency.check_ranks_agree)


def test_ranks_cannot_agree_by_one_answering_for_all():
    server = fake(dp=2, pin=False)
    server.balancer = iter(lambda: 0, None)
    with pytest.raises(AssertionError, match="DP rank 1 served none"):
        judge(server, consistency.check_ranks_agree)
    server.get = lambda path: ""
    with pytest.raises(HarnessError, match="disable-log-stats"):
        judge(server, consistency.check_ranks_agree)


def test_a_prefix_cache_that_never_hits_fails():
    server = fake(prefix_caching=True)
    server.get = lambda path: 'vllm:prefix_cache_hits_total{engine="0",model_name="toy"} 0.0'
    with pytest.raises(AssertionError, match="made no cache hit"):
        judge(server, consistency.check_prefix_cache)


@pytest.mark.parametrize("serve", [{}, {"speculative-config": {"method": "mtp"}}])
def test_a_server_that_drops_its_last_matched_block_still_hits(serve):
    server = fake(prefix_caching=True, serve=serve)
    server.dropped_blocks = 1
    assert judge(server, consistency.check_prefix_cache)["cached tokens"] == 16


@pytest.mark.parametrize(
    ("block", "serve", "needed"),
    [
        (1024, {}, 1040),
        (128, {"speculative-config": {"method": "eagle"}}, 272),
        (128, {"decode-context-parallel-size": "2"}, 272),
        (128, {}, None),
    ],
)
def test_a_context_too_short_for_a_cache_hit_is_named(block, serve, needed):
    server, oracle = fake(prefix_caching=True, block_size=block, serve=serve), LogprobComparator(1e-4, {})
    consistency.check_prefix_cache(Workloads(server), oracle)
    if needed:
        assert oracle.not_judged == [f"prefix cache hits (they need a max-model-len of {needed})"]
    else:
        assert not oracle.not_judged and oracle.measured["cached tokens"] == block


@pytest.mark.parametrize(
    ("check", "is_wrong", "subject"),
    [
        (consistency.check_load, lambda step: step.decode, "the first answers under load"),
        (consistency.check_load, lambda step: step.decode and step.index > 2, "answers under load"),
        (consistency.check_draining_batch, lambda step: step.decode, "a draining batch"),
        (consistency.check_ranks_agree, lambda step: step.decode, "a request after load"),
        (consistency.check_long_prompts, lambda step: step.decode, "a prompt just past a chunk"),
        (consistency.check_prefix_cache, lambda step: step.decode, "a repeated prefix"),
        (consistency.check_chat_and_streaming, lambda step: "stream" in step.body, "a streamed answer"),
        (consistency.check_chat_and_streaming, lambda step: "messages" in step.body, "a chat answer"),
    ],
)
def test_each_workload_notices_wrong_logprobs(check, is_wrong, subject):
    with pytest.raises(AssertionError, match=f"^Logprobs of {subject} differ"):
        judge(fake(error=lambda step: 0.1 * is_wrong(step)), check)


def drop_logprob(choices):
    choices[0]["logprobs"]["token_logprobs"].pop()


def abort(choices):
    choices[0]["finish_reason"] = "abort"


def drop_token(choices):
    drop_logprob(choices)
    choices[0]["token_ids"].pop()


@pytest.mark.parametrize(
    ("streamed", "garble", "words"),
    [
        (False, list.clear, "Sent 1 prompts, and got 0 answers"),
        (False, drop_logprob, "6 tokens came with 5 logprobs"),
        (False, drop_token, "Asked for 6 tokens, and the server sent 5"),
        (False, abort, "gave up on a request: finish_reason 'abort'"),
        (True, abort, "gave up on a request: finish_reason 'abort'"),
        (True, list.clear, "The stream ended before its first token"),
        (True, drop_token, "Asked for a stream of 6 tokens, and got 5"),
        (True, lambda choices: choices[0].update(text="?"), "The same tokens read '.' when streamed"),
    ],
)
def test_a_malformed_answer_fails(streamed, garble, words):
    server = fake()
    server.edit_reply = lambda body, choices: ("stream" in body) == streamed and garble(choices)
    with pytest.raises(AssertionError, match=words):
        judge(server, consistency.check_chat_and_streaming)


@pytest.mark.parametrize(
    "is_noisy",
    [
        lambda step: step.decode and step.index > 0,
        lambda step: step.body.get("echo") and len(step.body["prompt"]) == 2,
    ],
    ids=["in a batch's decode", "behind another prompt"],
)
def test_noise_is_found_where_a_lone_answer_has_none(is_noisy):
    server = fake(error=lambda step: 0.05 * bool(is_noisy(step)))
    assert 0.06 < measure_noise(Workloads(server)) < 0.08


@pytest.mark.parametrize(
    ("model", "serve", "passes"),
    [
        ({"quantization": "w8a8"}, {}, True),
        ({"quantization": "w4a8", "dtype": "float32"}, {}, True),
        ({}, {"kv-cache-dtype": "fp8"}, True),
        ({"quantization": "w8a16"}, {}, False),
        ({}, {}, False),
    ],
)
def test_only_rounded_activations_may_differ_as_healthy_w8a8_does(model, serve, passes):
    case = make_case(model={"dtype": "bfloat16", **model}, serve=serve)
    noise = clamp_noise(noise_range(case), 0.027)
    assert LogprobDiff.between([0.083] * 1023, [0] * 1023, noise).within_noise == passes


@pytest.mark.parametrize(("character", "kind"), [("!", "looping"), (" ", "empty")])
def test_nonsense_fails_unless_the_reference_talks_it_too(character, kind):
    server = fake()
    server.answer = lambda prompt, length: character * length
    with pytest.raises(AssertionError, match=f"are {kind}: 9 of 9; the reference has 0"):
        judge(server, check_samples, reference_for())
    assert judge(server, check_samples, measure_reference(Workloads(server), "a pruned model"))


def test_a_broken_server_cannot_raise_its_own_tolerance():
    case = make_case(model={"dtype": "bfloat16"})
    assert [clamp_noise(noise_range(case), noise) for noise in (0, 0.05, 3, None)] == [
        0.02,
        0.05,
        0.12,
        0.12,
    ]
    case = make_case(model={"dtype": "bfloat16", "noise_ceiling": 0.3})
    assert clamp_noise(noise_range(case), 3) == 0.3


@pytest.mark.parametrize("odd", [-9.0, float("nan")])
def test_one_garbage_token_is_not_averaged_away(odd):
    assert not LogprobDiff.between([-1.0] * 999 + [odd], [-1.0] * 1000, 0.03).within_noise


def stream(*chunks):
    server = FakeServer()
    server.stream = lambda path, body, rank: iter(chunks)
    return CompletionClient(server).stream("a", 2, None)


def test_a_stream_is_joined_and_must_end_properly():
    choice = {"text": "b", "prompt_token_ids": [97], "token_ids": [98], "logprobs": {"token_logprobs": [-1]}}
    piece = json.dumps({"choices": [choice]})
    assert stream(piece, piece, "[DONE]") == Completion((97,), (98, 98), [-1, -1], "bb", None)
    with pytest.raises(AssertionError, match="did not end with"):
        stream(piece)
    with pytest.raises(AssertionError, match=r"broke off with .*engine died"):
        stream(piece, '{"error": "engine died"}', "[DONE]")


def test_one_prompt_is_not_taken_for_a_list_of_letters():
    with pytest.raises(TypeError, match=r"Write \['Hello'\]"):
        CompletionClient(FakeServer()).generate("Hello", 2, None)


def test_no_answers_are_not_consistent():
    workloads, oracle = FakeServer().check_fixtures()
    with pytest.raises(HarnessError, match="no answer to compare for my prompts"):
        oracle.require_consistent(workloads.client, [], "my prompts", "")


def test_one_rerouted_token_is_forgiven_in_a_mixture_of_experts_alone():
    def passes(differences, reroutes):
        return LogprobDiff.between(differences, [0] * len(differences), 0.02, reroutes).within_noise

    assert passes([0, 0.01, 1], reroutes=True)
    assert not passes([0, 0.01, 1], reroutes=False)
    assert not passes([0, 1, 1], reroutes=True)
    assert not passes([0, 0, 9], reroutes=True)


def test_a_prompt_that_is_wholly_cached_must_be_right():
    server = fake(prefix_caching=True, error=lambda step: step.decode and step.position == 33)
    with pytest.raises(AssertionError, match="prompts that nearly match cached ones differ"):
        judge(server, consistency.check_prefix_cache)


def test_a_salt_must_keep_requests_apart():
    server = fake(prefix_caching=True)
    route = server.route
    server.route = lambda path, body, rank: route(path, {**body, "cache_salt": None}, rank)
    with pytest.raises(AssertionError, match="a new `cache_salt` got 32 tokens"):
        judge(server, consistency.check_prefix_cache)


@pytest.mark.parametrize(
    ("chunk", "words"), [(128, "froze\n.* 250 tokens in chunks of 128"), (256, "froze$")]
)
def test_a_server_that_is_lost_in_a_chunked_prompt_is_told_so(chunk, words):
    def freeze(body, choices):
        raise ServerFault("froze")

    server = fake(max_num_batched_tokens=chunk)
    server.edit_reply = freeze
    with pytest.raises(ServerFault, match=words):
        judge(server, check_logprobs, reference_for())
