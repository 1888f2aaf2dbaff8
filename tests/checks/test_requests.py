import contextlib
import threading

import pytest

from harness.checks import consistency, interruptions
from harness.checks.endings import check_bad_requests, check_endings
from harness.checks.interruptions import check_aborts, check_pause, check_preemption
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.services.endpoint import missing_capabilities
from harness.services.errors import RequestFailed
from harness.testing import FakeServer, make_case
from tests.checks.test_sampling import MisreadingServer


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(interruptions, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr(interruptions, "_PAUSE_SECONDS", 0)


def judge(server, check):
    workloads, oracle = server.check_fixtures()
    check(workloads, oracle.measured if check is check_endings else oracle)
    return oracle


@pytest.mark.parametrize("check", [check_endings, check_bad_requests, check_aborts, check_preemption])
@pytest.mark.parametrize(
    "serve", [{}, {"logprobs-mode": "raw_logits", "speculative-config": {"method": "mtp"}}]
)
def test_a_healthy_server_passes(check, serve):
    assert judge(FakeServer(make_case(serve=serve)), check).measured


@pytest.mark.parametrize(
    ("misread", "words"),
    [
        (lambda body: {"stop": []}, "'a stop string' .*finish_reason 'length'"),
        (lambda body: {"include_stop_str_in_output": False}, "'a stop string that is kept'"),
        (lambda body: {"stop_token_ids": []}, "'a stop token' "),
        (lambda body: {"min_tokens": 0}, "a stop token before `min_tokens`"),
        (lambda body: {"skip_special_tokens": True}, "`skip_special_tokens` is off"),
        (lambda body: {"ignore_eos": True}, "'EOS 94' "),
        (lambda body: {"ignore_eos": False}, "'ignore_eos' "),
        (lambda body: {"max_tokens": body["max_tokens"] + 1}, "'one token' .* in 2 tokens"),
        (lambda body: {"logit_bias": None}, "not those that its bias or mask leaves"),
        (lambda body: "prompt" in body and {"prompt": body["prompt"][1:]}, "for other prompt tokens"),
    ],
)
def test_each_way_to_end_must_work(misread, words):
    with pytest.raises(AssertionError, match=words):
        judge(MisreadingServer(misread), check_endings)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda choice: choice.update(text=choice["text"][:-1]), "(?s)half a stop string.*Split characters"),
        (lambda choice: "Anna" in choice["text"] and choice.update(index=3), "By their index they read"),
        (lambda choice: choice.update(finish_reason=None), "Only the last piece"),
        (lambda choice: choice["token_ids"].pop(), "`usage` of .* counts"),
    ],
)
def test_a_stream_must_end_as_a_whole_answer_does(spoil, words):
    server = FakeServer()
    server.edit_reply = lambda body, choices: body.get("stream") and spoil(choices[0])
    with pytest.raises(AssertionError, match=words):
        judge(server, check_endings)


@pytest.mark.parametrize(("status", "words"), [(200, "it was answered"), (500, "answered HTTP 500")])
def test_a_bad_request_must_get_a_4xx(status, words):
    class Careless(FakeServer):
        def route(self, path, body, rank):
            if body.get("temperature") != -1:
                return super().route(path, body, rank)
            if status == 500:
                raise RequestFailed(path, status, "")
            return {}

    with pytest.raises(AssertionError, match=f"a negative temperature must get a 4xx, but .*{words}"):
        judge(Careless(), check_bad_requests)


@pytest.mark.parametrize(
    ("check", "words"),
    [
        (check_bad_requests, "a request beside bad ones"),
        (check_aborts, "answers beside aborted requests"),
        (check_preemption, "answers after preemption"),
    ],
)
def test_neighbours_must_stay_right(check, words):
    server = FakeServer()
    server.logprob_error = lambda step: 0.1 * step.decode
    with pytest.raises(AssertionError, match=f"Logprobs of {words} differ"):
        judge(server, check)


def test_a_penalty_must_outlive_a_preemption():
    server = MisreadingServer(lambda body: {"temperature": 2})
    with pytest.raises(AssertionError, match="sampled wrongly after preemption"):
        judge(server, check_preemption)


@pytest.mark.parametrize(("check", "words"), [(check_aborts, "hung up"), (check_preemption, "preemptions")])
def test_blocks_must_come_back(check, words):
    server = FakeServer()
    server.edit_reply = lambda body, choices: server.gauges.update(kv_cache_usage_perc=0.01)
    with pytest.raises(AssertionError, match=f"{words}, an idle server holds 1.00% of its KV cache"):
        judge(server, check)


def test_an_abandoned_request_must_stop():
    class Deaf(FakeServer):
        @contextlib.contextmanager
        def abandon(self, path, body, *, rank=None):
            with super().abandon(path, body):
                yield
            self.post(path, {**body, "max_tokens": 1})

    with pytest.raises(AssertionError, match="generated the rest for nobody"):
        judge(Deaf(), check_aborts)


class OldServer(FakeServer):
    """It knows no way to preempt on request, and has a KV cache of ``blocks``."""

    blocks = 10**6

    def metrics(self):
        return super().metrics() + f'vllm:cache_config_info{{num_gpu_blocks="{self.blocks}"}} 1.0\n'

    def route(self, path, body, rank):
        if body.get("cache_salt"):
            super().route("/reset_prefix_cache?reset_running_requests=true", {}, rank)
        return super().route(path.partition("?")[0], body, rank)


def test_preemption_is_forced_by_a_small_cache_or_else_named_as_not_judged():
    server = OldServer()
    assert "num-gpu-blocks-override" in judge(server, check_preemption).not_judged[0]
    server.blocks = 16
    oracle = judge(server, check_preemption)
    assert oracle.measured["preemptions"]["by a full KV cache"] and not oracle.not_judged
    fillers = [body for body in server.requests if body.get("cache_salt")]
    assert sum(len(body["prompt"]) + body["max_tokens"] for body in fillers) > 16 * 16


class PausingServer(FakeServer):
    def __init__(self):
        super().__init__()
        self.running = threading.Event()
        self.running.set()

    def route(self, path, body, rank):
        if path == "/pause?mode=perhaps":
            raise ValueError("no such mode")
        if path.startswith("/pause"):
            self.running.clear()
        elif path == "/resume":
            self.running.set()
        elif path != "/is_paused":
            self.hold()
            return super().route(path, body, rank)
        return {"is_paused": not self.running.is_set()}

    def hold(self):
        self.running.wait()


def test_a_pause_passes_or_is_named_as_not_judged():
    assert "answers across a pause in mode abort" in judge(PausingServer(), check_pause).measured
    assert "no /pause with modes" in judge(FakeServer(), check_pause).not_judged[0]


def test_a_pause_must_hold_requests(monkeypatch):
    monkeypatch.setattr(interruptions.Streams, "received", property(lambda self: len(self.replies())))
    server = PausingServer()
    server.hold = lambda: None
    with pytest.raises(AssertionError, match="answered during a pause in mode keep"):
        judge(server, check_pause)


def test_a_pause_must_show_and_keep_answers_right():
    server = PausingServer()
    server.logprob_error = lambda step: 0.1 * step.decode
    with pytest.raises(AssertionError, match="across a pause in mode keep differ"):
        judge(server, check_pause)
    server.get = lambda path: {"is_paused": False}
    with pytest.raises(AssertionError, match="/is_paused says false"):
        judge(server, check_pause)
    assert server.running.is_set()


def case_with(config):
    case: Case = make_case()
    case.__dict__["additional_config"] = config
    return case


@pytest.mark.parametrize(
    "config",
    [{"lmhead_tensor_parallel_size": 2}, {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}}],
)
@pytest.mark.parametrize("mixes_masks", [True, False])
def test_a_split_head_is_judged_without_prompt_logprobs(config, mixes_masks):
    server = FakeServer(case_with(config))
    server.engine.mixes_token_masks = mixes_masks
    assert "logprobs" in server.capabilities
    judge(server, consistency.check_single_requests)
    server.logprob_error = lambda step: 0.1 * step.decode
    with pytest.raises(AssertionError, match="a lone request differ"):
        judge(server, consistency.check_single_requests)
    assert not any(body.get("echo") for body in server.requests)


def test_reduced_sampling_is_never_asked_for_logprobs():
    server = FakeServer(case_with({"enable_reduce_sample": True}))
    assert "enable_reduce_sample" in missing_capabilities(server.case)["logprobs"]
    assert judge(server, consistency.check_single_requests).not_judged == [
        "consistency (the case has no logprobs)"
    ]
    with pytest.raises(HarnessError, match="no logprobs to compare"):
        server.check_fixtures()[0].score_document([1])
    assert not any("logprobs" in body for body in server.requests)
