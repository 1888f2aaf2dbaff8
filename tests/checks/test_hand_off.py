from collections import Counter

import pytest

from harness.api import check_hand_off, check_transferred_kv
from harness.checks import hand_off
from harness.errors import HarnessError
from harness.testing import FakeServer, make_case

SAMPLES = {
    "taken": 'vllm:external_prefix_cache_hits_total{engine="0"}',
    "computed": 'vllm:prompt_tokens_by_source_total{engine="0",source="local_compute"}',
    "failed": 'vllm:mooncake_num_failed_transfers_total{engine="0"}',
}


class FakePair(FakeServer):
    """Two decoders. ``count`` says what a prompt of some length adds to the counters of each."""

    def __init__(self, count, samples=SAMPLES):
        super().__init__()
        self.count, self.samples = count, samples

    @property
    def routes(self):
        return {f"to decode-{number}": {"decoder": number} for number in (1, 2)}

    def metrics(self):
        totals = Counter()
        for body in self.requests:
            totals.update(self.count(len(body["prompt"]), body["decoder"]))
        return "".join(f"{sample} {totals[name]}.0\n" for name, sample in self.samples.items())


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(hand_off, "_COUNTER_SECONDS", 0)


def run(pair):
    measured, not_judged = {}, []
    check_hand_off(pair.check_fixtures()[0], measured, not_judged)
    return measured, not_judged


def test_a_decoder_may_compute_the_last_token_of_each_prompt():
    measured, not_judged = run(FakePair(lambda tokens, decoder: {"taken": tokens - 1, "computed": 1}))
    assert (measured["taken by the decoder"], not_judged) == (measured["prompt tokens"] - 4, [])


@pytest.mark.parametrize(
    ("count", "words"),
    [
        (lambda tokens, decoder: {"computed": tokens}, "the decoder took 0 from"),
        (lambda tokens, decoder: {"taken" if decoder == 1 else "computed": tokens}, "not disaggregated"),
        (lambda tokens, decoder: {"taken": tokens, "computed": tokens}, "not disaggregated"),
        (lambda tokens, decoder: {"taken": tokens, "failed": decoder - 1}, "2 KV transfers failed"),
    ],
)
def test_a_decoder_that_does_not_take_the_kv_fails(count, words):
    with pytest.raises(AssertionError, match=words):
        run(FakePair(count))


def test_a_missing_counter_is_excused_only_in_a_release_that_has_none():
    pair = FakePair(None, samples={})
    with pytest.raises(AssertionError, match="no transfer is proven"):
        run(pair)
    pair.case = make_case(serve={"disable-log-stats": True})
    with pytest.raises(HarnessError, match="`disable-log-stats` turns"):
        run(pair)
    pair.engine.lacks = lambda feature: feature == "kv_transfer_counter"
    measured, [reason] = run(pair)
    assert (measured, "whether the decoder takes the KV" in reason) == ({}, True)


def test_damaged_kv_fails_and_names_its_route():
    check_transferred_kv(*FakePair(None).check_fixtures())
    pair = FakePair(None)
    pair.logprob_error = lambda step: 0.01 * (step.body.get("decoder") == 2)
    with pytest.raises(AssertionError, match=r"answers to decode-2 differ.*suspect the KV transfer"):
        check_transferred_kv(*pair.check_fixtures())
