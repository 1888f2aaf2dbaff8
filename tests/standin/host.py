"""A stand-in Ascend host in a folder: cards behind an `npu-smi`, an engine, models, and its own state."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from harness.engines.ascend.release import named_release
from harness.files import SHIPPED, write_atomically
from tests.standin.install import install_stack, write

# What every matrix on the host can name.
MODELS = {
    "toy": {"family": "qwen", "experts": 0},
    "toy-moe": {"family": "deepseek", "experts": 8},
    "toy-w8a8": {"family": "qwen", "experts": 0, "quantization": "w8a8"},
}


@dataclass
class Outcome:
    """What one command left."""

    exit_code: int
    output: str
    results: Path

    @property
    def cases(self):
        """The cases in results.json, by ID."""
        return {case["id"]: case for case in json.loads((self.results / "results.json").read_text())["cases"]}

    @property
    def outcomes(self):
        return {case_id: case["outcome"] for case_id, case in self.cases.items()}


class StandinHost:
    """`engine/faults.py` lists the ways in which its servers can misbehave."""

    def __init__(self, folder, cards=8, soc="a2", release="0.23.0.post1"):
        self.folder = folder
        self.project = folder / "project"  # where commands run
        self._runs = 0
        known = named_release(release)
        self._facts = {"traits": sorted(known.features), "memory_mb": 65536}
        self.set(cards=cards, soc=soc, busy=[], unhealthy=[], broken=False)
        (folder / "allocations").mkdir()
        self.engine_python = install_stack(folder / "engine", known)
        devices = Path(__file__).with_name("engine") / "devices.py"
        launcher = f'#!/bin/sh\nSTANDIN_HOST="{folder}" exec "{sys.executable}" -I -S "{devices}" "$@"\n'
        write(folder / "engine/bin/npu-smi", launcher, mode=0o755)
        write(folder / "cann/aarch64-linux/ascend_toolkit_install.info", f"version={known.stack['cann']}\n")
        self._write_models()
        # Over the caller's own. The harness finds the engine behind the `vllm` on PATH.
        self.env = {
            "PATH": f"{self.engine_python.parent}{os.pathsep}{os.environ['PATH']}",
            "STANDIN_HOST": str(folder),
            "ASCEND_HOME_PATH": str(folder / "cann"),
            "NPU_MATRIX_LOCKS": str(folder / "locks"),
            "NPU_MATRIX_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": "1",
        }

    def set(self, **facts):
        """`cards`, `soc`, `memory_mb`, `broken`, and lists of ids: `busy` and `unhealthy`."""
        self._facts |= facts
        write_atomically(self.folder / "host.json", json.dumps(self._facts))

    def write_matrix(self, text, name="matrix"):
        """The text need not say `backend: ascend`, and can name the `MODELS`."""
        path, text = self.project / "matrices" / f"{name}.yaml", textwrap.dedent(text)
        write_atomically(path, text if "backend:" in text else f"{text}\nbackend: ascend\n")
        return path

    def pytest(self, matrix, *arguments, suite=None, timeout=120):
        """Runs the shipped suites on the matrix's text, or else the text ``suite``."""
        return self.finish(self.start_pytest(matrix, *arguments, suite=suite), timeout)

    def start_pytest(self, matrix, *arguments, suite=None):
        """As `pytest`, in the background and in a process group of its own. Hand the result to `finish`."""
        self._runs += 1
        results = self.folder / f"results{self._runs}"
        suites = SHIPPED / "suites"
        if suite:
            suites = self.project / f"test_suite{self._runs}.py"
            suites.write_text(textwrap.dedent(suite))
        own = ("-p", "harness.plugin", "-c", os.devnull, "--rootdir=.", "--confcutdir=.", suites)
        files = (f"--matrix={self.write_matrix(matrix, f'matrix{self._runs}')}", f"--results={results}")
        return self.start("pytest", *own, *files, *arguments, results=results)

    def npu_matrix(self, *arguments):
        return self.finish(self.start("npu-matrix", *arguments))

    def finish(self, process, timeout=120):
        try:
            output = process.communicate(timeout=timeout)[0]
        finally:
            process.kill()
        return Outcome(process.returncode, output, process.results)

    def start(self, program, *arguments, results=None):
        of_this_run = ("PYTEST_ADDOPTS", "PYTEST_CURRENT", "PYTEST_XDIST")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(of_this_run)}
        process = subprocess.Popen(
            [Path(sys.executable).with_name(program), *arguments],
            cwd=self.project,
            env=inherited | self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        process.results = results
        return process

    def _write_models(self):
        catalog = {}
        for name, facts in MODELS.items():
            folder = self.folder / "models" / name
            tensor = {"dtype": "BF16", "shape": [4], "data_offsets": [0, 8]}
            header = json.dumps({"model.layers.0.self_attn.o_proj.weight": tensor}).encode()
            write(folder / "config.json", json.dumps({"num_experts": facts["experts"]}))
            weights = len(header).to_bytes(8, "little") + header + name.encode().ljust(8)
            (folder / "model.safetensors").write_bytes(weights)
            catalog[name] = {"source": str(folder), "heads": 16, "layers": 16, **facts}
        write(self.project / "matrices" / "models.yaml", json.dumps({"models": catalog}))
