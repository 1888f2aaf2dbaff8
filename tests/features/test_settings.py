"""How settings switch features on, and `proves:`."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.engines.companions import fetch_adapters, fetch_companions
from harness.engines.launch import LaunchContext, vllm_launch
from harness.errors import Findings, HarnessError, InputError
from harness.features.proofs import check_proofs
from harness.matrix.case import Case
from harness.matrix.features import Features
from harness.matrix.loading import load_matrices, read_matrix
from harness.matrix.models import facts_from_config
from harness.testing import FakeServer, make_case

ENGINE = SimpleNamespace(python=Path(sys.executable))


def case_with(tmp_path, value):
    file = tmp_path / "matrix.yaml"
    file.write_text(f"backend: cpu\naxes:\n  model: tiny-qwen\n  parallel: tp2\n  mine:\n    fast: {value}\n")
    matrix = read_matrix(file)
    return Case(matrix, {axis: values[0] for axis, values in matrix.axes.items()})


class Proving(FakeServer):
    def ask_worker(self, method, dp_rank, rank):
        if method != "npu_matrix_config":
            return super().ask_worker(method, dp_rank, rank)
        return {"values": {"a.on": 1, "a.mode": "FULL", "a.rank": rank}, "classes": ["FastOp"]}


def prove(tmp_path, proofs):
    server = Proving(case_with(tmp_path, f"{{env: {{FAST: 1}}, proves: {proofs}}}"))
    server.log.write_text("INFO fast path (on)\n")
    workloads, _ = server.check_fixtures()
    check_proofs(workloads, [])
    return server


def test_what_the_server_shows_passes(tmp_path):
    proofs = "{log: fast path (on), counter: 'vllm:generation_tokens', uses: FastOp, "
    proofs += "config: {a.on: true, a: {mode: full}}}"
    assert Features(prove(tmp_path, proofs).case).unproven == []


def test_a_counter_alone_proves_nothing_where_there_are_no_metrics(tmp_path):
    def check(proofs):
        server = Proving(case_with(tmp_path, f"{{serve: {{disable-log-stats: true}}, proves: {proofs}}}"))
        not_judged = []
        check_proofs(server.check_fixtures()[0], not_judged)
        return not_judged

    assert check("{counter: fast, uses: FastOp}") == ["the counter fast (the case has no /metrics)"]
    with pytest.raises(HarnessError, match=r"matrix\.yaml:6 has only counters, and `disable-log-stats`"):
        check("{counter: fast}")


def test_each_missing_proof_is_a_finding_with_its_place(tmp_path):
    counters = "['vllm:prefix_cache_hits', nothing]"
    with pytest.raises(Findings) as raised:
        prove(tmp_path, f"{{log: slow, counter: {counters}, uses: SlowOp, config: {{a.rank: 0, a.b: 1}}}}")
    places, lacks = zip(*(one.split(" asks for: ") for one in raised.value.findings), strict=True)
    assert all(place.endswith("matrix.yaml:6") for place in places)
    assert lacks[:4] == (
        "its log does not contain 'slow'.",
        "the model has no SlowOp (on every worker).",
        "the config has no a.b (on every worker).",
        "a.rank is 1, not 0 (on DP rank 0, worker 1).",
    )
    assert lacks[-1] == "/metrics has no counter nothing."


@pytest.mark.parametrize(
    ("proofs", "message"),
    [
        ("{}", "give at least one of"),
        ("{logs: x}", "Did you mean 'log'"),
        ("{log: ''}", "at least 1 character"),
        ("{config: {a b: 1}}", "is not a path"),
        ("{config: {a.b: }}", "has no value"),
        ("a line", "expected 'key: value' entries"),
    ],
)
def test_a_proof_that_cannot_be_checked_is_refused(tmp_path, proofs, message):
    with pytest.raises(InputError, match=rf"matrix\.yaml:6: .*{message}"):
        case_with(tmp_path, f"{{proves: {proofs}}}")


def test_a_value_with_settings_and_no_proof_is_unproven(tmp_path):
    assert Features(case_with(tmp_path, "{env: {FAST: 1}}")).unproven == ["mine=fast"]
    assert Features(case_with(tmp_path, "{socs: a2}")).unproven == []


def test_every_shipped_value_has_a_proof():
    for matrix in load_matrices(None):
        for axis, values in matrix.axes.items():
            for value in values:
                assert not Features(Case(matrix, {axis: value})).unproven, matrix.path


def test_the_models_folder_reaches_the_command():
    case = make_case(serve={"speculative-config": {"model": "$MODEL/draft"}, "lora-modules": ["a=$MODEL/a"]})
    context = LaunchContext.example(case)
    argv = vllm_launch(case, context, default_options={}, options={}, default_env={}, env={}).argv
    assert {"a=org/toy/a", '{"model": "org/toy/draft"}'} <= set(argv)


def test_adapters_are_found_in_each_of_vllms_spellings(tmp_path):
    (tmp_path / "a").mkdir()
    written = ["a=$MODEL/a", f'{{"name": "b", "path": "{tmp_path}"}}', {"name": "c", "path": str(tmp_path)}]
    folders = fetch_adapters(make_case(serve={"lora-modules": written}), tmp_path, ENGINE)
    assert folders == {"a": tmp_path / "a", "b": tmp_path, "c": tmp_path}


@pytest.mark.parametrize(
    ("serve", "message"),
    [
        ({"lora-modules": "no-name"}, r"matrix\.yaml:1: 'no-name' is not an adapter"),
        ({"lora-modules": "a=./here"}, "runs in a folder of its own"),
        ({"speculative-config": {"model": "$MODEL/missing"}}, "missing, which toy-tp1 names"),
    ],
)
def test_weights_that_the_server_would_not_find_are_refused(tmp_path, serve, message):
    with pytest.raises(HarnessError, match=message):
        fetch_companions(make_case(serve=serve), tmp_path, ENGINE)


def test_a_config_tells_hybrid_and_vision_models():
    facts = facts_from_config(
        {"vision_config": {"depth": 2}, "text_config": {"layer_types": ["linear", "full"]}}
    )
    assert (facts["hybrid"], facts["images"]) == (True, True)
    facts = facts_from_config({"layer_types": ["full", "full"]})
    assert (facts["hybrid"], facts["images"]) == (False, False)


def test_a_hub_id_is_downloaded_by_the_client_that_the_server_uses(tmp_path, monkeypatch):
    (tmp_path / "modelscope.py").write_text("def snapshot_download(name):\n    return '/cache/' + name")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    folders = fetch_adapters(make_case(serve={"lora-modules": "a=org/a"}), tmp_path, ENGINE)
    assert folders == {"a": Path("/cache/org/a")}
