import json
from unittest.mock import Mock

import pytest

from harness.checks import consistency
from harness.checks.client import LONGEST_FORCED_PASS, Answer, Client
from harness.checks.reference import check_logprobs, check_samples, measure_reference
from harness.checks.tolerance import Gap, believed_noise, noise_range
from harness.checks.workloads import Workloads
from harness.errors import HarnessError
from tests.checks.toy import ToyServer, toy_case

LONG = {"max_model_len": 4096, "max_num_batched_tokens": 2048}


def reference_for(**options):
    return measure_reference(Workloads(ToyServer(**options)), "a healthy toy")


@pytest.mark.parametrize("options", [{}, LONG, {"max_model_len": 96}, {"dp": 2}, {"dp": 4, "pin": False}])
def test_a_healthy_server_passes_everything(options):
    server = ToyServer(**options)
    for check in (
        consistency.check_lone_requests,
        consistency.check_load,
        consistency.check_draining_batch,
        consistency.check_prefix_cache,
        consistency.check_long_prompts,
    ):
        assert server.judged_by(check)
    assert server.judged_by(check_logprobs, reference_for())["reference"] == "a healthy toy"
    assert server.judged_by(check_samples, reference_for())


def test_a_decode_error_is_told_from_a_prefill_error():
    server = ToyServer(error=lambda step: 0.01 * step.decode)
    with pytest.raises(AssertionError, match=r"a lone request differ .* decode steps look wrong"):
        server.judged_by(consistency.check_lone_requests)


def test_a_long_context_is_judged_without_a_large_forced_pass():
    server = ToyServer(error=lambda step: 0.5 * (step.position > 4000), **LONG)
    with pytest.raises(AssertionError, match="agree up to position 2001"):
        server.judged_by(check_logprobs, reference_for(**LONG))
    forced = [prompt for body in server.requests if body.get("echo") for prompt in body["prompt"]]
    assert max(map(len, forced)) == LONGEST_FORCED_PASS


def test_a_decode_error_at_the_context_limit_is_caught():
    server = ToyServer(error=lambda step: 0.01 * (step.decode and step.position > 4000), **LONG)
    with pytest.raises(AssertionError, match="4090 tokens of 4096"):
        server.judged_by(consistency.check_long_prompts)


def test_the_batch_drains_through_and_just_above_each_capture_size():
    answers = Workloads(ToyServer(capture_sizes=[1, 2, 4, 8, 16, 24], max_num_seqs=20)).drain()
    running = {sum(len(answer.tokens) > step for answer in answers) for step in range(200)}
    assert running == {20, 17, 16, 9, 8, 5, 4, 3, 2, 1, 0}


@pytest.mark.parametrize("pin", [True, False])
def test_one_bad_rank_is_caught_with_or_without_a_pin(pin):
    assert ToyServer(dp=2, pin=pin).judged_by(consistency.check_ranks_agree)
    server = ToyServer(dp=2, pin=pin, error=lambda step: 0.01 * step.rank)
    with pytest.raises(AssertionError, match="one of them computes wrongly"):
        server.judged_by(consistency.check_ranks_agree)


def test_ranks_cannot_agree_by_one_answering_for_all():
    server = ToyServer(dp=2, pin=False)
    server.balancer = iter(lambda: 0, None)
    with pytest.raises(AssertionError, match="DP rank 1 served none"):
        server.judged_by(consistency.check_ranks_agree)
    server.get = lambda path: ""
    with pytest.raises(HarnessError, match="disable-log-stats"):
        server.judged_by(consistency.check_ranks_agree)


def test_a_prefix_cache_that_never_hits_fails():
    server = ToyServer(prefix_caching=True)
    server.get = lambda path: 'vllm:prefix_cache_hits_total{engine="0",model_name="toy"} 0.0'
    with pytest.raises(AssertionError, match="made no cache hit"):
        server.judged_by(consistency.check_prefix_cache)


@pytest.mark.parametrize(("character", "kind"), [("!", "looping"), (" ", "empty")])
def test_nonsense_fails_unless_the_reference_talks_it_too(character, kind):
    server = ToyServer()
    server.says = ord(character)
    with pytest.raises(AssertionError, match=f"are {kind}: 9 of 9; the reference has 0"):
        server.judged_by(check_samples, reference_for())
    assert server.judged_by(check_samples, measure_reference(Workloads(server), "a pruned model"))


def test_a_broken_server_cannot_raise_its_own_tolerance():
    case = toy_case("bfloat16")
    assert [believed_noise(noise_range(case), noise) for noise in (0, 0.05, 3, None)] == [
        0.02,
        0.05,
        0.12,
        0.12,
    ]
    case.model.noise_ceiling = 0.3
    assert believed_noise(noise_range(case), 3) == 0.3


@pytest.mark.parametrize("odd", [-9.0, float("nan")])
def test_one_garbage_token_is_not_averaged_away(odd):
    assert not Gap.between([-1.0] * 999 + [odd], [-1.0] * 1000, 0.03).within_noise


def stream(*chunks):
    server = Mock(**{"post.return_value": "".join(f"data: {chunk}\n\n" for chunk in chunks)})
    return Client(server).stream("a", 2, None)


def test_a_stream_is_joined_and_must_end_properly():
    choice = {"text": "b", "prompt_token_ids": [97], "token_ids": [98], "logprobs": {"token_logprobs": [-1]}}
    piece = json.dumps({"choices": [choice]})
    assert stream(piece, piece, "[DONE]") == Answer((97,), (98, 98), [-1, -1], "bb", None)
    with pytest.raises(AssertionError, match="did not end with"):
        stream(piece)
    with pytest.raises(AssertionError, match=r"broke off with .*engine died"):
        stream(piece, '{"error": "engine died"}', "[DONE]")


def test_one_rerouted_token_is_forgiven_in_a_mixture_of_experts_alone():
    def passes(differences, reroutes):
        return Gap.between(differences, [0] * len(differences), 0.02, reroutes).within_noise

    assert passes([0, 0.01, 1], reroutes=True)
    assert not passes([0, 0.01, 1], reroutes=False)
    assert not passes([0, 1, 1], reroutes=True)
    assert not passes([0, 0, 9], reroutes=True)
