"""What release 0.1.0 stored, and what its docs showed, still works. Do not edit the files in 0.1.0/.

That release's own code wrote the baselines, on a fake server. tests/results has a record that it wrote.
"""

import json
import shutil
from pathlib import Path

import pytest

import harness
from harness.api import check_logprobs, check_samples
from harness.references import recorded
from harness.references.data import Reference
from harness.testing import FakeServer, StandinHost, make_case
from harness.testing.host import write

STORED = Path(__file__).with_name("0.1.0")


def test_its_recorded_reference_opens_whole_and_judges_a_server(tmp_path):
    file = STORED / "baselines/m/logprobs-bfloat16.json"
    written = json.loads(file.read_text())
    assert Reference.load(file).model_dump(mode="json", include=set(written)) == written

    shutil.copytree(file.parent, tmp_path / "toy")
    case = make_case(model={"dtype": "bfloat16"})
    reference = recorded.find(case, tmp_path)
    server = FakeServer(case, max_model_len=96)
    server.logprob = lambda step: written["logprobs"].get(str(step.position), 0)
    assert server.tokenize("Julia") == reference.tokens[:5]
    assert list(server.check_fixtures()[0].document) == reference.tokens
    check_logprobs(*server.check_fixtures(), reference)
    check_samples(*server.check_fixtures(), reference)
    server.logprob_error = lambda step: 0.1
    with pytest.raises(AssertionError, match="differ from the reference"):
        check_logprobs(*server.check_fixtures(), reference)


def test_its_example_checks_pass_on_its_example_matrix(tmp_path):
    host = StandinHost(tmp_path)
    weights = {"source": str(tmp_path / "models/toy-moe"), "family": "deepseek", "mla": True}
    models = {"deepseek-v2-lite": weights, "deepseek-v2-lite-w8a8": {**weights, "quantization": "w8a8"}}
    write(host.project / "matrices/models.yaml", json.dumps({"models": models}))
    suite = "\n\n".join(
        (STORED / f"example-of-{page}.txt").read_text() for page in ("getting-started", "checks")
    )

    run = host.pytest((STORED / "example-matrix.yaml").read_text(), "--release=0.23.0", "-n0", suite=suite)

    assert run.exit_code == 0, run.output
    assert set(run.outcomes.values()) == {"passed"}
    included = run.cases["deepseek_v2_lite-dp2_tp2_ep-acl_decode-sleep2-nz0-plain"]
    assert [check["name"] for check in included["checks"]] == ["test_round_trip", "test_my_prompt"]


def test_its_example_of_the_gate_gives_what_it_showed():
    verdict = harness.judge(baseline=[1] * 1000, outcomes=[1] * 900 + [0] * 100, drop=0.03)
    assert (verdict.passed, verdict.items_used, verdict.lost, verdict.gained) == (False, 100, 14, 0)
