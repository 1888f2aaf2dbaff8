"""What a server starts with: its variables, and the module that stands for the `vllm` command."""

import gc
import os
import subprocess
import sys

from harness.engines.launch import Launch
from harness.files import ENGINE_PATH, write_atomically
from harness.services.starter import engine_environment

FAKE_VLLM = """
import gc, multiprocessing, sys
from npu_matrix_engine import plugin

def report(name):
    before = gc.get_threshold()
    plugin.keep_stores_on_loopback = lambda: None
    plugin.register()
    print(name, before > gc.get_threshold(), gc.get_threshold() == USUAL, flush=True)

def main():
    report(sys.argv[1])
    child = multiprocessing.get_context("spawn").Process(target=report, args=["child"])
    child.start()
    child.join()
"""


def test_each_process_collects_garbage_seldom_only_until_its_plugins_load(tmp_path):
    write_atomically(tmp_path / "vllm/__init__.py", FAKE_VLLM.replace("USUAL", str(gc.get_threshold())))
    write_atomically(tmp_path / "vllm/entrypoints/cli/main.py", "import vllm\nvllm.main()")
    env = {"PYTHONPATH": os.pathsep.join(map(str, (ENGINE_PATH, tmp_path)))}
    command = [sys.executable, "-m", "npu_matrix_engine.vllm_main", "serve"]
    output = subprocess.check_output(command, env=env, text=True, timeout=60)
    assert output.splitlines() == ["serve True True", "child True True"]


def test_a_server_gets_ci_only_from_its_case():
    inherited = {"CI": "true", "HF_HOME": "/models"}
    env = engine_environment(inherited, Launch((), {}))
    assert "CI" not in env and env["HF_HOME"] == "/models"
    assert engine_environment(inherited, Launch((), {"CI": "1"}))["CI"] == "1"
