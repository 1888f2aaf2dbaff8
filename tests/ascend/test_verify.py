import pytest

from tests.evidence import evidence

O_PROJ = {"name": "model.layers.0.self_attn.o_proj", "dtype": "bfloat16", "format": 29, "count": 72}
HEALTHY = {"graph_mode": "FULL_DECODE_ONLY", "replays": {"FULL": 9}, "ge_graphs": 0, "nz_mode": 2}


def worker(rank, **changes):
    return evidence(rank=rank, ascend=HEALTHY | {"linear_layers": [O_PROJ]} | changes)


@pytest.fixture
def verify(plan):
    def ask(workers, axes="graph: acl_decode, nz: 2", release="0.23.0"):
        engine, planned = plan(f"model: qwen3-30b-a3b, parallel: tp2, {axes}", release)
        return engine.verify(planned.cases[0], workers)

    return ask


def test_a_server_that_is_its_label_passes(verify):
    assert verify([worker(0), worker(1)]) == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"graph_mode": "PIECEWISE"}, "expects ACL graph mode FULL_DECODE_ONLY, but it runs PIECEWISE"),
        ({"replays": {}}, "but it replayed none"),
        ({"replays": {"PIECEWISE": 4}}, "replay FULL graphs, but it replayed 4 PIECEWISE"),
        ({"ge_graphs": 1}, "expects no GE graph"),
        ({"nz_mode": 1}, "its NZ mode is 1"),
        ({"linear_layers": []}, "unproven"),
        (
            {"linear_layers": [O_PROJ | {"format": 2}]},
            "found ND (format 2) in model.layers.0.self_attn.o_proj",
        ),
    ],
)
def test_one_wrong_worker_is_named(verify, changes, words):
    [fault] = verify([worker(0), worker(1, **changes)])
    assert fault.startswith("DP rank 0, worker 1: ")
    assert words in fault


@pytest.mark.parametrize(
    ("axes", "changes", "words"),
    [
        ("graph: ge", {}, "expects a compiled GE graph"),
        ("graph: eager", {"graph_mode": "NONE"}, "expects no ACL graph to be replayed"),
        ("nz: 0", {"nz_mode": 0}, "in ND format, but found NZ"),
    ],
)
def test_what_should_be_off_or_other_is_noticed(verify, axes, changes, words):
    [fault] = verify([worker(0, **changes), worker(1, **changes)], axes, "0.11.0")
    assert fault.startswith("every worker: ")
    assert words in fault


def test_no_evidence_is_no_pass(verify):
    assert "no worker" in verify([])[0]
    assert "no evidence that it runs on an NPU" in verify([worker(0), evidence(rank=1)])[0]
