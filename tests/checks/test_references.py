"""The stand-in engine has no transformers, so its references come from other cases or from records."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from harness.checks import peer
from harness.errors import HarnessError
from tests.checks.toy import ToyServer
from tests.standin.host import StandinHost

ONLY_LOGPROBS = ("-n0", "-k", "test_logprobs")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return StandinHost(tmp_path_factory.mktemp("host"))


def check(outcome, case_id):
    return outcome.cases[case_id]["checks"][0]


def test_the_simplest_case_is_the_reference_of_others_but_never_its_own(host):
    matrix = "{backend: ascend, axes: {model: toy-w8a8, parallel: [tp1, tp2]}}"
    outcome = host.pytest(matrix, *ONLY_LOGPROBS)
    assert outcome.outcomes == {"toy_w8a8-tp1": "passed", "toy_w8a8-tp2": "passed"}, outcome.output
    assert check(outcome, "toy_w8a8-tp2")["measured"]["reference"] == "the case toy_w8a8-tp1"
    assert check(outcome, "toy_w8a8-tp1")["measured"]["reference"] == "the case toy_w8a8-tp1-eager-plain"


def some_case(**serve):
    model = SimpleNamespace(quantization=None, noise_ceiling=None)
    return SimpleNamespace(
        id="toy-tp1", model_name="toy", model=model, dtype="float32", serve=serve, launcher="serve", cards=1
    )


def test_a_case_that_fails_its_own_checks_is_no_reference_and_is_launched_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(peer, "check_label", lambda workloads: None)
    monkeypatch.setattr(peer, "_launch", lambda backend, case: case.id)
    server, case = ToyServer(error=lambda step: 0.1 * step.decode), some_case()
    server.case.dtype, server.case.model, server.stop = case.dtype, case.model, Mock()
    start = Mock(return_value=server)
    for _ in range(2):
        with pytest.raises(HarnessError, match="toy-tp1 failed its own checks: Logprobs of a lone request"):
            peer.peer_reference(SimpleNamespace(describe=dict), case, tmp_path, start, tmp_path / "logs")
    assert start.call_count == server.stop.call_count == 1
