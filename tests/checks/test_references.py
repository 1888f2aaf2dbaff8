"""The stand-in engine has no transformers, so its references come from other cases or from records."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from harness.engines.launch import Launch
from harness.errors import HarnessError
from harness.references import other_case as peer
from harness.references.cache import Cache
from harness.services.errors import ServerFault
from harness.testing import FakeServer, StandinHost, make_case

ONLY_LOGPROBS = ("-n0", "-k", "test_logprobs")
PORT_CLASH = ServerFault("The port is taken.", SimpleNamespace(kind="infrastructure", title="A port clash"))


def check(outcome, case_id):
    return outcome.cases[case_id]["checks"][0]


def test_the_simplest_case_is_the_reference_of_others_but_never_its_own(tmp_path):
    host = StandinHost(tmp_path)
    matrix = "{backend: ascend, axes: {model: toy-w8a8, parallel: [tp1, tp2]}}"
    outcome = host.pytest(matrix, *ONLY_LOGPROBS)
    assert outcome.outcomes == {"toy_w8a8-tp1": "passed", "toy_w8a8-tp2": "passed"}, outcome.output
    assert check(outcome, "toy_w8a8-tp2")["measured"]["reference"] == "the case toy_w8a8-tp1"
    plain = "toy_w8a8-tp1-eager-plain-of-toy_w8a8-tp1"
    assert check(outcome, "toy_w8a8-tp1")["measured"]["reference"] == f"the case {plain}"
    assert "self-consistent only (2 cases)" in outcome.output
    again = host.npu_matrix("run", f"--case={plain}", *ONLY_LOGPROBS)
    assert again.outcomes == {plain: "passed"}, again.output


class Bench:
    """Runs that want one case as their reference, with a cache and a results folder in common."""

    def __init__(self, folder):
        self.folder = folder
        self.weights = folder / "weights"
        self.weights.mkdir()
        self.versions = {"vllm": "0.23.0", "fingerprint": "a"}
        launch = Launch(("vllm", "serve"), {})
        self.engine = SimpleNamespace(describe=self.versions.copy, launch=lambda case, site: launch)
        self.engine.platform = SimpleNamespace(chip="a2")
        self.launches = self.stops = 0
        self.faults = []  # one for each of the next launches
        self.error = lambda step: 0

    def new_run(self):
        self.run = peer.OtherCaseReferences(self.engine, Cache(self.folder / "results"))
        self.run.forget_failures()
        return self

    def get(self):
        return self.run.get(make_case(), self.weights, self.start)

    @contextmanager
    def start(self):
        self.launches += 1
        if self.faults:
            raise self.faults.pop()
        self.server = FakeServer()
        self.server.logprob_error = self.error
        try:
            yield self.server
        finally:
            self.stops += 1


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(peer, "check_label", lambda workloads: None)
    return Bench(tmp_path).new_run()


def test_a_case_that_fails_its_own_checks_is_launched_once_in_each_run(bench):
    bench.error = lambda step: 0.1 * step.decode
    for _ in range(2):
        with pytest.raises(HarnessError, match="toy-tp1 failed its own checks: Logprobs of a lone request"):
            bench.get()
    assert bench.launches == bench.stops == 1
    bench.error = lambda step: 0
    assert bench.new_run().get().source == "the case toy-tp1"


def test_a_launch_is_retried_after_a_port_clash(bench):
    bench.faults = [PORT_CLASH]
    assert bench.get().source == "the case toy-tp1"


def test_two_port_clashes_cost_one_case_and_not_the_next(bench):
    bench.faults = [PORT_CLASH] * 2
    with pytest.raises(HarnessError, match="infrastructure failure twice: The port is taken"):
        bench.get()
    assert bench.get().source == "the case toy-tp1"


@pytest.mark.parametrize(
    ("change", "launches"),
    [
        (lambda bench, patch: bench.versions.update(fingerprint="b"), 2),
        (lambda bench, patch: patch.setenv("HCCL_DETERMINISTIC", "true"), 2),
        (lambda bench, patch: setattr(bench.engine.platform, "chip", "emulated"), 2),
        (lambda bench, patch: (bench.weights / "config.json").write_text("{}"), 2),
        (lambda bench, patch: (bench.weights / ".mdl").write_text("looked up again"), 1),
        (lambda bench, patch: patch.setenv("GITHUB_RUN_ID", "the next"), 1),
    ],
    ids=["code", "variable", "chip", "weights", "modelscope", "job"],
)
def test_a_cached_reference_lasts_until_something_could_change_it(bench, monkeypatch, change, launches):
    bench.get()
    change(bench, monkeypatch)
    bench.new_run().get()
    assert bench.launches == launches


def test_nothing_is_cached_from_an_engine_that_was_edited_during_the_run(bench):
    bench.error = lambda step: bench.versions.update(fingerprint="b") or 0
    bench.get()
    bench.versions["fingerprint"] = "a"
    bench.new_run().get()
    assert bench.launches == 2


def test_with_a_cache_that_cannot_be_written_a_run_still_shares_its_reference(bench):
    (bench.folder / "cache").write_text("a file, in which not even root can make a folder")
    assert bench.get() == bench.new_run().get()
    assert bench.launches == 1
