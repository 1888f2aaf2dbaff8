"""The checks of adapters, images, hybrid attention, context parallelism and EPLB, on fake servers."""

import zlib

import pytest

from harness.features.adapters import check_adapters
from harness.features.blocks import check_context_parallel, check_hybrid_attention
from harness.features.images import check_images
from harness.features.rebalancing import check_rebalancing
from harness.references.data import ImageAnswer, Reference
from harness.references.images import ANSWER_TOKENS, SCORED_TOKENS, questions
from harness.testing import FakeServer, make_case


def reference_with(**fields):
    return Reference(format=1, source="a test", noise=0, tokens=[], logprobs={}, samples=[], **fields)


EFFECTS = {"fake": 0, "one": -0.5, "two": -1.0}


class Adapted(FakeServer):
    """An adapter lowers every logprob by a constant."""

    def __init__(self):
        super().__init__(make_case(serve={"lora-modules": ["one=/one", {"name": "two", "path": "/two"}]}))
        self.case.env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "True"
        self.effects = dict(EFFECTS)
        self.faults = {"load": self.effects.__setitem__}

    def logprob(self, step):
        return super().logprob(step) + self.effects[step.body["model"]]

    def post(self, path, body=None, *, rank=None):
        if path == "/v1/load_lora_adapter":
            return self.faults["load"](body["lora_name"], EFFECTS[body["lora_path"][1:]])
        return None if path == "/v1/unload_lora_adapter" else super().post(path, body, rank=rank)


def merged_weights():
    workloads, _ = Adapted().check_fixtures()
    base = workloads.score_document(range(1, len(workloads.document)))
    adapters = {name: dict(enumerate((one + EFFECTS[name] for one in base), 1)) for name in ("one", "two")}
    return reference_with(adapters=adapters)


def test_healthy_adapters_pass_and_say_if_they_lack_a_reference():
    for reference, missing in ((merged_weights(), 0), (None, 2)):
        workloads, oracle = Adapted().check_fixtures()
        check_adapters(workloads, oracle, reference)
        assert len(oracle.not_judged) == missing
        assert oracle.measured["a copy of the adapter two"]["mean"] == 0


def erring(where):
    return lambda server: setattr(server, "logprob_error", lambda step: 0.5 * bool(where(step)))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda server: server.effects.update(two=0), "The adapter two gives the base model's logprobs"),
        (
            lambda server: server.effects.update(one=-0.4),
            "adapter one differ from transformers with the adapter",
        ),
        (
            erring(lambda step: step.decode and step.body["model"] == "fake"),
            "the base model in a mixed batch",
        ),
        (erring(lambda step: step.decode and len(step.body["prompt"][0]) == 50), "does not tell them apart"),
        (lambda server: server.faults.update(load=server.effects.setdefault), "the name's earlier adapter"),
    ],
)
def test_a_wrong_adapter_fails(fault, message):
    server = Adapted()
    fault(server)
    with pytest.raises(AssertionError, match=message):
        check_adapters(*server.check_fixtures(), merged_weights())


def seen_in(pictures):
    logprob = -(zlib.crc32("".join(pictures).encode()) % 100) / 10
    scores, tokens = [logprob] * SCORED_TOKENS, [7] * ANSWER_TOKENS
    return ImageAnswer(
        prompt=[1] * 40, prompt_logprobs=scores, tokens=tokens, logprobs=scores[:ANSWER_TOKENS]
    )


class Seeing(FakeServer):
    def __init__(self):
        super().__init__(make_case(model={"images": True}))
        self.see = lambda pictures, body: seen_in(pictures)
        self.hits, self.hit = 0, 1

    def post(self, path, body=None, *, rank=None):
        if path == "/metrics":
            return f'vllm:mm_cache_hits_total{{engine="0"}} {self.hits}'
        if path != "/v1/chat/completions":
            return super().post(path, body, rank=rank)
        self.hits += self.hit
        parts = body["messages"][0]["content"][:-1]
        answer = self.see([part["image_url"]["url"].partition(",")[2] for part in parts], body)
        content = [{"logprob": logprob} for logprob in answer.logprobs]
        return {
            "choices": [{"index": 0, "token_ids": answer.tokens, "logprobs": {"content": content}}],
            "prompt_token_ids": answer.prompt,
            "prompt_logprobs": [{"1": {"logprob": logprob}} for logprob in answer.prompt_logprobs],
        }


IMAGES = reference_with(images=[seen_in(question.pictures) for question in questions(2)])
FIRST = questions(1)[0].pictures


def test_healthy_images_pass_and_say_if_they_lack_a_reference():
    for reference, missing in ((IMAGES, []), (None, ["images against transformers"])):
        workloads, oracle = Seeing().check_fixtures()
        check_images(workloads, oracle, reference)
        assert oracle.not_judged == missing
        assert oracle.measured["cached images"] == 5


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("see", lambda pictures, body: seen_in(FIRST), "Two different images gave the same logprobs"),
        ("see", lambda pictures, body: seen_in(pictures[::-1]), "after two images in one prompt differ"),
        (
            "see",
            lambda pictures, body: seen_in(pictures).model_copy(update={"prompt": [1] * 39}),
            "39 tokens",
        ),
        (
            "see",
            lambda pictures, body: seen_in(pictures if "prompt_logprobs" in body else FIRST),
            "a second image of the same size, sent again.*ignores the pixels",
        ),
        ("see", lambda pictures, body: seen_in("" if body["cache_salt"] else pictures), "in a new prompt"),
        ("hit", 0, "did not move vllm:mm_cache_hits"),
        ("logprob_error", lambda step: step.decode, "text beside images"),
    ],
)
def test_a_wrong_image_fails(name, fault, message):
    server = Seeing()
    setattr(server, name, fault)
    with pytest.raises(AssertionError, match=message):
        check_images(*server.check_fixtures(), IMAGES)


class Reporting(FakeServer):
    """Its workers say what `replies` holds, besides what a fake worker says."""

    def __init__(self, case=None, **limits):
        super().__init__(case, **limits)
        self.replies = {"npu_matrix_cache_kinds": lambda: {"block_sizes": {"Full": 16, "Mamba": 16}}}

    def ask_worker(self, method, dp_rank, rank):
        usual = super().ask_worker(method, dp_rank, rank) if method == "npu_matrix_report" else {}
        return usual | self.replies.get(method, dict)()


def test_hybrid_attention_passes_and_says_if_the_context_is_short():
    workloads, oracle = Reporting(prefix_caching=True).check_fixtures()
    check_hybrid_attention(workloads, oracle)
    assert oracle.measured["cached tokens"] > 0
    workloads, oracle = Reporting(block_size=128).check_fixtures()
    check_hybrid_attention(workloads, oracle)
    assert oracle.not_judged == ["a context of 3 blocks (it needs a max-model-len of 424)"]


def test_state_that_is_lost_at_a_border_or_never_cached_fails():
    server = Reporting(prefix_caching=True)
    server.dropped_blocks = 9
    with pytest.raises(AssertionError, match="sent twice made no hit"):
        check_hybrid_attention(*server.check_fixtures())
    server.logprob_error = lambda step: step.decode and step.position == 16
    with pytest.raises(AssertionError, match=r"an answer to 12 tokens.*recurrent state"):
        check_hybrid_attention(*server.check_fixtures())


def test_context_parallelism_needs_its_groups():
    server = Reporting(make_case(parallel="tp2", serve={"decode-context-parallel-size": 2}))
    with pytest.raises(AssertionError, match="worker 0: expected a DCP group of 2, not of 1"):
        check_context_parallel(*server.check_fixtures())
    server.replies["npu_matrix_report"] = lambda: {"dcp": {"rank": 0, "size": 2}}
    workloads, oracle = server.check_fixtures()
    check_context_parallel(workloads, oracle)
    assert "an answer to 33 tokens" in oracle.measured


def rebalancing(moves_after=6, checksums=(1,)):
    server = Reporting(make_case(serve={"enable-eplb": True, "eplb-config": {"step_interval": 100}}))
    server.has_moved = lambda: len(server.requests) > moves_after
    server.replies["npu_matrix_expert_maps"] = lambda: {
        "checksums": [one + server.has_moved() for one in checksums]
    }
    return server


def test_rebalancing_stops_once_the_experts_have_moved():
    workloads, oracle = rebalancing().check_fixtures()
    check_rebalancing(workloads, oracle)
    assert oracle.measured["steps"] == 7 * 32


@pytest.mark.parametrize(
    ("server_options", "where", "message"),
    [
        ({"checksums": ()}, lambda step: False, "no worker has a table"),
        ({"moves_after": 99}, lambda step: False, "No expert moved in 352 steps"),
        ({}, lambda step: step.decode, "while experts moved"),
        ({}, lambda step: len(step.tokens) > 100, "after experts moved"),
    ],
)
def test_wrong_rebalancing_fails(server_options, where, message):
    server = rebalancing(**server_options)
    server.logprob_error = lambda step: server.has_moved() and where(step)
    with pytest.raises(AssertionError, match=message):
        check_rebalancing(*server.check_fixtures())
