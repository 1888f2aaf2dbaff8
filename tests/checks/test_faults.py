"""A few faults of the benchmark, in real vLLM."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.engine

ROOT = Path(__file__).parents[2]
SOME = ["layout_on_tp_rank", "decode_only", "cache_hit", "lost_buffer", "real_expert_reload"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = ["--no-controls", f"--folder={tmp_path_factory.mktemp('faults')}"]
    command = [sys.executable, "-m", "benchmarks.faults.run", *options, *SOME]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("name", SOME)
def test_the_fault_fails_its_case_and_the_message_points_at_it(run, name):
    assert f"{name}: caught." in run.stdout, run.stdout + run.stderr
