"""The checks of speculative decoding, on a fake server with faults planted in it."""

import math
import random
from pathlib import Path

import pytest

from harness.features.speculation import check_speculation, check_speculation_lasts, check_verification
from harness.references import recorded
from harness.references.acceptance import Acceptance
from harness.references.choice import Choice
from harness.testing import FakeServer, make_case

ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
TOP = [-1.0, -1.5, -2.0, -2.5, -3.0, -3.5, -4.0, -4.5]


class Speculating(FakeServer):
    """It makes 12 drafts for each answer, and `rates` says how many are accepted."""

    def __init__(self, method="eagle", **serve):
        config = {"method": method, "num_speculative_tokens": 2}
        super().__init__(make_case(serve={"speculative-config": config, **serve}), prefix_caching=True)
        self.drafts, self.accepted = 0, [0, 0]
        self.rates = lambda body: (0.75, 0.5)
        self.drafts_for = lambda body: 12
        self.generator = random.Random(0)
        self.draw = lambda: self.generator.choices(TOP[:4], map(math.exp, TOP[:4]))[0]
        self.greedy = TOP[0]

    def post(self, path, body=None, *, rank=None):
        if path == "/metrics":
            lines = [f'vllm:spec_decode_num_drafts_total{{engine="0"}} {self.drafts}']
            for position, count in enumerate(self.accepted):
                lines.append(f'{ACCEPTED}{{engine="0",position="{position}"}} {count}')
            return "\n".join(lines)
        if path != "/v1/completions":
            return super().post(path, body, rank=rank)
        choices = [self.choose(index, list(prompt), body) for index, prompt in enumerate(body["prompt"])]
        drafts = self.drafts_for(body) * len(choices)
        self.drafts += drafts
        self.accepted = [
            count + drafts * rate for count, rate in zip(self.accepted, self.rates(body), strict=True)
        ]
        self.edit_reply(body, choices)
        return {"choices": choices}

    def choose(self, index, prompt, body):
        """A token's id is the rank of its logprob, so that a forced pass can repeat it."""
        logprobs = [self.draw() if "top_k" in body else self.greedy for _ in range(body["max_tokens"])]
        tokens = [TOP.index(logprob) for logprob in logprobs]
        if body.get("echo"):
            logprobs = [TOP[token % len(TOP)] for token in prompt + tokens]
        tops = [{f"token_id:{token}": logprob for token, logprob in enumerate(TOP)}] * len(logprobs)
        choice = {"index": index, "text": "", "prompt_token_ids": prompt, "token_ids": tokens}
        return {**choice, "logprobs": {"token_logprobs": logprobs, "top_logprobs": tops}}


def with_baselines(server, folder, recording=False):
    return Choice(acceptance=recorded.find_acceptance(server.case, folder, "cpu", recording=recording))


def record(server, folder):
    check_speculation(*server.check_fixtures(), with_baselines(server, folder, recording=True))
    return recorded.changes(server.folder, folder)


def test_a_healthy_server_passes_and_lacks_only_a_baseline(tmp_path):
    server = Speculating()
    workloads, oracle = server.check_fixtures()
    check_speculation(workloads, oracle, with_baselines(server, tmp_path))
    check_verification(workloads, oracle)
    check_speculation_lasts(workloads, oracle)
    assert oracle.measured["short prompts"] == {"drafts": 192, "accepted by position": [144, 96]}
    assert oracle.not_judged == ["acceptance of drafts: no baseline"]


def is_long(body):
    return len(body["prompt"][-1]) > 100


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("drafts_for", lambda body: 0, "no draft was made for short prompts"),
        ("rates", lambda body: (0, 0), "None of 192 drafts for short prompts was accepted"),
        ("rates", lambda body: (0.75, 0.25 if len(body["prompt"]) == 6 else 0.5), "in a batch.*position 2"),
        ("rates", lambda body: (0.75, 0), "up to position 1, and only 0 at position 2"),
        ("drafts_for", lambda body: 4 if len(body["prompt"]) == 6 else 12, "in a batch.*came from drafts"),
        (
            "edit_reply",
            lambda body, choices: choices[0]["token_ids"].append(0),
            "with drafts the server sent 33",
        ),
    ],
)
def test_a_broken_drafter_fails(name, fault, message):
    server = Speculating()
    setattr(server, name, fault)
    with pytest.raises(AssertionError, match=message):
        check_speculation(*server.check_fixtures(), Choice())


def test_a_drafter_that_misreads_cached_blocks_fails():
    server, salts = Speculating(), []

    def rates(body):
        salts.append(body["cache_salt"])
        return (
            (0.25, 0.25)
            if is_long(body) and len(body["prompt"]) > 1 and salts[-1] in salts[:-1]
            else (0.75, 0.5)
        )

    server.rates = rates
    with pytest.raises(AssertionError, match="after a prefix cache hit"):
        check_speculation(*server.check_fixtures(), Choice())


def test_a_drafter_that_wears_out_fails():
    server = Speculating()
    workloads, oracle = server.check_fixtures()
    check_speculation(workloads, oracle, Choice())
    server.drafts_for = lambda body: 0
    with pytest.raises(AssertionError, match="at the end than at the start"):
        check_speculation_lasts(workloads, oracle)


def test_dummy_weights_need_not_accept_a_draft():
    server = Speculating(**{"load-format": "dummy"})
    server.rates = lambda body: (0, 0)
    workloads, oracle = server.check_fixtures()
    check_speculation(workloads, oracle, Choice())
    assert "not trained for this model" in oracle.not_judged[0]


def test_a_recorded_baseline_gates_each_position(tmp_path):
    trusted, worse = Speculating(), Speculating()
    [first] = record(trusted, tmp_path)
    assert "none -> [144, 96] of 192 drafts" in first.description
    [file] = recorded.accept(trusted.folder, tmp_path)
    assert file.relative_to(tmp_path).parent == Path("toy")
    workloads, oracle = trusted.check_fixtures()
    check_speculation(workloads, oracle, with_baselines(trusted, tmp_path))
    assert not oracle.not_judged

    worse.rates = lambda body: (0.75, 0.25)
    with pytest.raises(AssertionError, match=r"than in the baseline.*position 2 fell from 0\.50 to 0\.25"):
        check_speculation(*worse.check_fixtures(), with_baselines(worse, tmp_path))
    [lower] = record(worse, tmp_path)
    assert lower.differs
    assert with_baselines(Speculating("mtp"), tmp_path).acceptance.accepted is None


def test_answers_that_part_widen_the_tolerance():
    old = Acceptance(drafts=200, accepted=[150], answers=[[1] * 32] * 16)
    same = Acceptance(drafts=200, accepted=[135], answers=old.answers)
    parted = Acceptance(drafts=200, accepted=[135], answers=[[1] * 16 + [2] * 16] * 16)
    assert list(same.drops(old, exact=True))
    assert not list(same.drops(old, exact=False))
    assert not list(parted.drops(old, exact=True))


def shift_decoded(body, choices):
    if not body.get("echo"):
        for choice in choices:
            choice["logprobs"]["token_logprobs"][-1] += 0.5


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("greedy", TOP[1], "it accepted a wrong draft"),
        ("draw", lambda: TOP[5], "Suspect the rejection sampler's top-k"),
        ("draw", lambda: TOP[0], "drafts must not change the odds"),
        ("draw", lambda: TOP[1], "drafts must not change the odds"),
        ("edit_reply", shift_decoded, "what rejected drafts leave"),
        (
            "edit_reply",
            lambda body, choices: choices[0]["logprobs"]["token_logprobs"].pop(),
            "with 31 logprobs",
        ),
    ],
)
def test_a_broken_rejection_sampler_fails(name, fault, message):
    server = Speculating()
    setattr(server, name, fault)
    with pytest.raises(AssertionError, match=message):
        check_verification(*server.check_fixtures())
