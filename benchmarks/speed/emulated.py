"""What the emulated device can show: two checkouts of vllm-ascend compared, and the cost of the probe."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.engines.emulated.install import Emulator
from harness.files import ENGINE_PATH
from harness.results.record import load_run

_MATRIX = {
    "backend": "ascend",
    "axes": {"model": "tiny-qwen", "parallel": "tp1", "graph": "eager"},
    "serve": {"max-model-len": 256, "max-num-seqs": 8},
}
_FILE = "vllm_ascend/ops/activation.py"
_EDITS = {"a harmless edit": "1.0 * torch_npu.npu_swiglu(", "a wrong edit": "1.01 * torch_npu.npu_swiglu("}


def compare_checkouts() -> bool:
    """Return whether the harmless edit passes, and the wrong one fails."""
    outcomes = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "matrix.yaml").write_text(json.dumps(_MATRIX))
        for name in ("base", "edited"):
            shutil.copytree(
                Emulator(None).tree.root, folder / name, ignore=shutil.ignore_patterns("csrc", "docs")
            )
        source = (folder / "base" / _FILE).read_text()
        for name, call in _EDITS.items():
            (folder / "edited" / _FILE).write_text(source.replace("torch_npu.npu_swiglu(", call))
            command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-k", "against", "--emulate"]
            command += [f"--release={folder / 'edited'}", f"--against={folder / 'base'}"]
            subprocess.run([*command, f"--matrix={folder / 'matrix.yaml'}", f"--results={folder / 'run'}"])
            [case] = load_run(folder / "run").cases
            print(f"{name}: {case.outcome}; left out: {case.left_out}")
            for check in case.checks:
                print(f"  {check.name} {check.outcome}: {check.message or check.measured}", flush=True)
            outcomes.append(case.outcome)
    return outcomes == ["passed", "failed"]


def time_probe() -> int:
    script = Path(__file__).with_name("injected") / "probe_cost.py"
    env = {**os.environ, "PYTHONPATH": str(ENGINE_PATH), "ASCEND_RT_VISIBLE_DEVICES": "0"}
    return subprocess.run([Emulator(None).python(), script], env=env, timeout=200).returncode
