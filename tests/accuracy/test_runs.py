import json
import re
import shlex

from harness.results.record import load_run
from harness.testing import StandinHost
from harness.testing.host import write

from .conftest import TASKS

MATRIX = """
models:
  mine: {{source: {source}, tasks: {{name: parity, include_path: {tasks}, limit: 40}}}}
axes: {{model: mine, parallel: [tp1, tp2]}}
"""


def test_the_commands_that_a_missing_baseline_prints_lead_to_a_green_run(tmp_path):
    host = StandinHost(tmp_path)
    host.write_matrix(MATRIX.format(source=tmp_path / "models" / "toy", tasks=TASKS))
    # It replaces the packaged check, since the stand-in knows no grammar.
    write(host.project / "suites/test_features.py", "def test_structured_output(case): pass")

    first = host.npu_matrix("run", "--case", "mine-tp1")
    assert first.exit_code == 1
    assert "mine has no baseline for parity in bfloat16 on a2" in first.output
    record, accept = re.search(r"npu-matrix (.* --record)\n.*npu-matrix (baseline .*)", first.output).groups()
    for command in (record, accept):
        done = host.npu_matrix(*shlex.split(command))
        assert done.exit_code == 0, done.output

    gated = host.npu_matrix("run", "-k", "test_accuracy", "-n0")
    assert gated.exit_code == 0, gated.output
    assert gated.output.count("(baseline) on 40 of 40 items; 0 lost, 0 gained") >= 2

    mistyped = host.npu_matrix("run", "--baselines", "fixtures/baselnes")
    assert mistyped.exit_code != 0
    assert "--baselines: there is no folder" in mistyped.output


def test_a_dataset_that_cannot_be_had_costs_only_the_accuracy_check(tmp_path):
    host = StandinHost(tmp_path)
    (tmp_path / "empty").mkdir()
    lost = {"name": "shuffled", "include_path": str(TASKS), "dataset_path": str(tmp_path / "empty")}
    lost["published"] = {"scores": {"acc,none": 0.5}, "source": "a paper"}
    model = {
        "source": str(tmp_path / "models" / "toy"),
        "tasks": [lost, {"name": "gsm8k", "required": False}],
    }
    host.write_matrix(f"models: {{mine: {json.dumps(model)}}}\naxes: {{model: mine}}\n")

    own = "def test_no_drop(accuracy):\n    with accuracy.assert_no_drop(): pass"
    write(host.project / "suites/test_own.py", own)

    selected = "test_label or test_accuracy or test_no_drop"
    done = host.npu_matrix("run", "-k", selected, f"--results={tmp_path}/run")
    (case,) = load_run(tmp_path / "run").cases
    checks = {check.name: check for check in case.checks}
    outcomes = {name: check.outcome for name, check in checks.items()}
    assert outcomes == {"test_label": "passed", "test_accuracy": "error", "test_no_drop": "passed"}, (
        done.output
    )
    assert "task shuffled: cannot load the dataset" in checks["test_accuracy"].message
