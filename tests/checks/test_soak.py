from types import SimpleNamespace

import pytest

from harness.checks import soak
from harness.checks.soak import check_batch_sizes, check_soak
from harness.testing import FakeServer
from harness.testing.server import MIB
from tests.checks.test_sampling import MisreadingServer


@pytest.fixture(autouse=True)
def _short_rounds(monkeypatch):
    """A round is one reading of memory, and has only the request with top-k."""
    requests = soak.mixed_requests
    monkeypatch.setattr(soak, "_STEPS_PER_READING", 1)
    monkeypatch.setattr(soak, "_ROUND_TOKENS", 10)
    monkeypatch.setattr(
        soak,
        "mixed_requests",
        lambda *given, **named: [r for r in requests(*given, **named) if r.name == "top-k"],
    )


def run(server, host_mib=lambda: 100):
    process = SimpleNamespace(pid=1, name=lambda: "worker")
    process.memory_info = lambda: SimpleNamespace(rss=host_mib() * MIB)
    server.reported_limits["max_model_len"] = 64
    server._process = SimpleNamespace(processes=lambda: [process])
    workloads, oracle = server.check_fixtures()
    check_soak(workloads, oracle, steps=70)
    return oracle.measured


def test_memory_that_grows_and_then_rests_passes():
    readings = iter([100, 110, 120, 130, 130])
    measured = run(FakeServer(), lambda: next(readings))
    assert measured["MiB"]["Host memory of worker (pid 1)"] == [100, 110, 120, 130, 130]
    assert measured["engine steps"] > 70


def test_growth_that_slows_down_gets_more_time_but_must_end():
    filling = [100, 119, 142, 156, 160, 169, 173]
    readings = iter([*filling, 173])
    assert run(FakeServer(), lambda: next(readings))["MiB"]["Host memory of worker (pid 1)"][-1] == 173
    readings = iter([*filling, *range(177, 300, 4)])
    with pytest.raises(AssertionError, match="does not level off"):
        run(FakeServer(), lambda: next(readings))


def test_memory_must_level_off():
    server, readings = FakeServer(), iter(range(100, 200, 5))

    def leak(body, choices):
        server.memory["kv_cache"] += MIB

    server.edit_reply = leak
    with pytest.raises(AssertionError, match=r"Host memory .* does not level off: \[100, 105.*Device memory"):
        run(server, lambda: next(readings))


@pytest.mark.parametrize(
    ("is_wrong", "words"),
    [
        (lambda step, late: late / 10, "the document after 75 steps differ from those at the start"),
        (
            lambda step, late: step.decode and step.position > 50,
            "long answers in steps 0 to 55 of the long run differ",
        ),
    ],
)
def test_logprobs_must_stay_what_they_were(is_wrong, words):
    server = FakeServer()
    server.logprob_error = lambda step: 0.01 * is_wrong(step, bool(server.requests))
    with pytest.raises(AssertionError, match=words):
        run(server)


@pytest.mark.parametrize(("top_k", "words"), [(0, "sampled wrongly after step 0"), (1, "got the likeliest")])
def test_sampling_is_judged_all_along(top_k, words):
    with pytest.raises(AssertionError, match=words):
        run(MisreadingServer(lambda body: body["top_k"] and {"top_k": top_k}))


def run_sizes(monkeypatch, seconds, error=lambda step: 0):
    server, clock = FakeServer(max_num_seqs=4), [0.0]
    server.logprob_error = error
    server.edit_reply = lambda body, choices: clock.append(clock[-1] + seconds(len(choices)))
    monkeypatch.setattr(soak, "time", SimpleNamespace(monotonic=lambda: clock[-1]))
    check_batch_sizes(*server.check_fixtures())


def test_a_size_may_be_slow_once_but_not_always(monkeypatch):
    hiccups = {3: 50}
    run_sizes(monkeypatch, lambda size: hiccups.pop(size, 1))
    with pytest.raises(AssertionError, match=r"A batch of 3 takes 5.000 s at best, and one of 4 only 1.000"):
        run_sizes(monkeypatch, lambda size: 5 if size == 3 else 1)


def test_each_size_must_be_right(monkeypatch):
    with pytest.raises(AssertionError, match="batches of each size differ"):
        run_sizes(monkeypatch, lambda size: 1, lambda step: step.decode and len(step.body["prompt"]) == 2)
