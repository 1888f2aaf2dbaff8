import random

import pytest

from harness.checks import sampling
from harness.checks.sampler import happens_too_often
from harness.checks.sampling import check_sampling, check_sampling_without_logprobs, mixed_requests
from harness.testing import FakeServer, make_case

NO_LOGPROBS = {"logprobs-mode": "raw_logits"}


class MisreadingServer(FakeServer):
    """It samples by other options than it was sent."""

    def __init__(self, misread, **case):
        super().__init__(make_case(**case))
        self.misread = misread

    def post(self, path, body=None, *, rank=None):
        if body and body.get("return_tokens_as_token_ids"):
            body = {**body, **(self.misread(body) or {})}
        return super().post(path, body, rank=rank)


def judge(server, check=check_sampling):
    workloads, oracle = server.check_fixtures()
    check(workloads, oracle)
    return oracle.measured


@pytest.mark.parametrize(
    "case", [{}, {"parallel": "dp2", "serve": {"speculative-config": {"method": "mtp"}}}]
)
def test_a_right_sampler_passes(case):
    server = FakeServer(make_case(**case))
    assert judge(server)["tokens changed by"]["frequency_penalty"]
    assert judge(server, check_sampling_without_logprobs)["greedy tokens"]["largest"] == 0
    assert any(body.get("logit_bias") for body in server.requests) == (not case)


@pytest.mark.parametrize(
    ("misread", "words"),
    [
        (lambda body: {"temperature": body["temperature"] or 1}, "a greedy request must get the best token"),
        (lambda body: {"top_k": body["top_k"] and body["top_k"] + 1}, "which `top_k` forbids"),
        (lambda body: {"top_p": 1}, "which `top_p` forbids"),
        (lambda body: {"min_p": 0}, "which `min_p` forbids"),
        (lambda body: {"allowed_token_ids": None}, "not among `allowed_token_ids`"),
        (lambda body: {"logit_bias": None}, "`logit_bias` forces"),
        (lambda body: {"frequency_penalty": 0}, "frequency_penalty' .* is better by"),
        (lambda body: {"presence_penalty": 0}, "presence_penalty' .* is better by"),
        (lambda body: {"repetition_penalty": 1}, "the penalty was against it"),
        (lambda body: {"logprobs": 3}, r"list \[3, 4\] top logprobs"),
        (lambda body: {"top_k": max(body["top_k"] - 1, body["top_k"] > 0)}, "top-k got the likeliest token"),
        (lambda body: body["temperature"] == 0.25 and {"temperature": 4}, "Suspect the temperature"),
        (lambda body: {"seed": -1}, "Suspect that the seed is ignored"),
        (lambda body: {"n": 1}, r"got the choices \[0\]"),
        (lambda body: {"top_p": 0}, "The valid request .* was refused"),
    ],
)
def test_each_option_must_be_heeded(misread, words):
    with pytest.raises(AssertionError, match=words):
        judge(MisreadingServer(misread))


def test_a_release_that_mixes_up_masks_gets_them_alone():
    server = MisreadingServer(lambda body: {"allowed_token_ids": None})
    server.engine.mixes_token_masks = False
    assert not any(
        "allowed_token_ids" in one.options for one in mixed_requests(server.check_fixtures()[0], 8)
    )
    with pytest.raises(AssertionError, match="not among `allowed_token_ids`"):
        judge(server)


def test_a_penalty_with_nothing_to_change_gets_longer_answers_and_is_then_not_judged(monkeypatch):
    monkeypatch.setitem(sampling._PENALTIES, "presence_penalty", {"presence_penalty": 1e-9})
    monkeypatch.delitem(sampling._PENALTIES, "a negative presence_penalty")
    server = FakeServer()
    workloads, oracle = server.check_fixtures()
    check_sampling(workloads, oracle)
    assert [body["max_tokens"] for body in server.requests if "presence_penalty" in body] == [8, 32]
    assert oracle.not_judged == ["presence_penalty (the model gave it nothing to change)"]
    with pytest.raises(AssertionError, match=r"max_tokens=32.* is better by"):
        judge(MisreadingServer(lambda body: body["max_tokens"] == 32 and {"temperature": 1}))


def test_a_wrong_token_is_caught_where_all_requests_are_alike():
    server = MisreadingServer(lambda body: body.get("n") == 8 and {"top_k": 0})
    with pytest.raises(AssertionError, match="which `top_k` forbids"):
        judge(server)


def test_the_choices_of_a_request_may_not_be_copies():
    def copy(body, choices):
        if body.get("n") == 3:
            choices[1] = {**choices[0], "index": 1}

    server = MisreadingServer(lambda body: body.get("n") == 3 and {"temperature": 3, "seed": 0})
    server.edit_reply = copy
    with pytest.raises(AssertionError, match=r"Two choices of .* are the same tokens"):
        judge(server)


def test_logprobs_may_not_be_taken_after_the_temperature():
    server = FakeServer()
    server.logprob_error = lambda step: 0.1 * bool(step.body.get("echo"))
    with pytest.raises(AssertionError, match="Logprobs of sampled answers differ"):
        judge(server)


@pytest.mark.parametrize(
    ("serve", "misread", "words"),
    [
        ({}, lambda body: {"temperature": 1}, "greedy tokens differ from those of the likeliest"),
        ({}, lambda body: {"bad_words": []}, r"which has the banned \(97,\)"),
        (NO_LOGPROBS, lambda body: body["max_tokens"] > 1 and {"allowed_token_ids": [111]}, "another token"),
    ],
)
def test_requests_without_logprobs_are_judged_too(serve, misread, words):
    with pytest.raises(AssertionError, match=words):
        judge(MisreadingServer(misread, serve=serve), check_sampling_without_logprobs)


def test_luck_is_not_blamed_and_a_doubled_chance_is():
    chance = random.Random(0)

    def trials(factor):
        odds = [chance.uniform(0, 0.5) for _ in range(300)]
        return [(one, chance.random() < factor * one) for one in odds]

    assert not any(happens_too_often(trials(1)) for _ in range(50))
    assert all(happens_too_often(trials(2)) for _ in range(5))
