"""An edited checkout of vllm-ascend, on the emulated device."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.files import cache_folder

pytestmark = pytest.mark.emulator

CASE = "tiny_qwen-tp2-eager-sleep0-nz0-serve"


def test_a_checkout_is_used_in_place_and_a_missing_kernel_is_an_error_that_names_it(tmp_path):
    checkout = tmp_path / "vllm-ascend"
    release = cache_folder() / "emulator-vllm_ascend-0.23.0.post1"
    shutil.copytree(release, checkout, ignore=shutil.ignore_patterns("csrc", "docs", "tests", "_version.py"))
    file = checkout / "vllm_ascend/ops/activation.py"
    file.write_text(file.read_text().replace("npu_swiglu", "npu_brand_new_swiglu"))
    git = ["git", "-C", checkout, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)

    command = [Path(sys.executable).with_name("npu-matrix"), "run", "--emulate", f"--release={checkout}"]
    done = subprocess.run([*command, f"--case={CASE}"], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 1, done.stdout + done.stderr
    record = json.loads((tmp_path / "results/latest/results.json").read_text())
    [case] = record["cases"]
    assert case["outcome"] == "error"
    assert "torch_npu.npu_brand_new_swiglu is not emulated" in case["checks"][0]["message"]
    assert record["soc"] == "emulated"
    assert commit.startswith(record["versions"]["vllm-ascend commit"])
    assert "not on an NPU" in done.stdout
