"""A stand-in Ascend host in a folder, on which real pytest runs take a second or two.

It has cards behind an `npu-smi`, an engine whose servers are `standin.server`, models, locks and a cache.
"""

import json
import os
import subprocess
import sys
import sysconfig
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.engines.ascend.release import named_release
from harness.files import SHIPPED, write_atomically
from harness.lint.settings.snapshots import shipped
from harness.testing.server import write_weights

RELEASE = "0.23.0.post1"

# What every matrix on the host can name.
MODELS: dict[str, dict[str, Any]] = {
    "toy": {"family": "qwen", "experts": 0},
    "toy-moe": {"family": "deepseek", "experts": 8},
    "toy-w8a8": {"family": "qwen", "experts": 0, "quantization": "w8a8"},
}

_STANDIN = Path(__file__).with_name("standin")
_SERVE = "import standin.server\nstandin.server.main()\n"


@dataclass
class FinishedCommand:
    """What one command on the host left."""

    exit_code: int
    output: str
    results: Path

    @property
    def cases(self) -> dict[str, Any]:
        """Return the cases in results.json, by ID."""
        record = json.loads((self.results / "results.json").read_bytes())
        return {case["id"]: case for case in record["cases"]}

    @property
    def outcomes(self) -> dict[str, str]:
        return {case_id: case["outcome"] for case_id, case in self.cases.items()}


class RunningCommand(subprocess.Popen[str]):
    """A command on the host, and the folder of its results."""

    results: Path


class StandinHost:
    """Runs `pytest` and `npu-matrix` in a project of its own. `standin.server` lists the faults to plant."""

    def __init__(self, folder: Path, cards: int = 8, soc: str = "a2") -> None:
        self.folder = folder
        self.project = folder / "project"  # where commands run
        self.engine_python = folder / "engine/bin/python"
        self._runs = 0
        self._facts: dict[str, object] = {}
        self.set(cards=cards, soc=soc, memory_mb=65536, busy=[], unhealthy=[], broken=False)
        (folder / "allocations").mkdir()
        self._install_engine()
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

    def set(self, **facts: object) -> None:
        """Change `cards`, `soc`, `memory_mb`, `broken`, or the lists of card ids `busy` and `unhealthy`."""
        self._facts |= facts
        write_atomically(self.folder / "host.json", json.dumps(self._facts))

    def write_matrix(self, text: str, name: str = "matrix") -> Path:
        """Write a matrix and return its path. It need not say `backend: ascend`, and can name `MODELS`."""
        text = textwrap.dedent(text)
        if "backend:" not in text:
            text += "\nbackend: ascend\n"
        path = self.project / "matrices" / f"{name}.yaml"
        write_atomically(path, text)
        return path

    def pytest(
        self, matrix: str, *arguments: object, suite: str | None = None, timeout: float = 120
    ) -> FinishedCommand:
        """Run the text of a matrix with the shipped suites, or else with the text of ``suite``."""
        return self.finish(self.start_pytest(matrix, *arguments, suite=suite), timeout)

    def start_pytest(self, matrix: str, *arguments: object, suite: str | None = None) -> RunningCommand:
        """Start what `pytest` runs, in a process group of its own. Hand the result to `finish`."""
        self._runs += 1
        results = self.folder / f"results{self._runs}"
        suites = SHIPPED / "suites"
        if suite:
            suites = self.project / f"test_suite{self._runs}.py"
            suites.write_text(textwrap.dedent(suite), encoding="utf-8")
        own = ("-p", "harness.plugin", "-c", os.devnull, "--rootdir=.", "--confcutdir=.", suites)
        files = (f"--matrix={self.write_matrix(matrix, f'matrix{self._runs}')}", f"--results={results}")
        return self.start("pytest", *own, *files, *arguments, results=results)

    def npu_matrix(self, *arguments: object) -> FinishedCommand:
        return self.finish(self.start("npu-matrix", *arguments))

    def start(self, program: str, *arguments: object, results: Path | None = None) -> RunningCommand:
        of_this_run = ("PYTEST_ADDOPTS", "PYTEST_CURRENT", "PYTEST_XDIST")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(of_this_run)}
        process = RunningCommand(
            [Path(sys.executable).with_name(program), *map(str, arguments)],
            cwd=self.project,
            env=inherited | self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        process.results = results or self.project / "results/latest"
        return process

    def finish(self, process: RunningCommand, timeout: float = 120) -> FinishedCommand:
        try:
            output = process.communicate(timeout=timeout)[0]
        finally:
            process.kill()
        return FinishedCommand(process.returncode, output, process.results)

    def _install_engine(self) -> None:
        """Lay out a virtual environment in which the harness finds the Ascend stack."""
        venv, release = self.folder / "engine", named_release(RELEASE)
        site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": venv}))
        python = Path(sys.executable).resolve()
        write(venv / "pyvenv.cfg", f"home = {python.parent}\ninclude-system-site-packages = false\n")
        write(venv / "bin/vllm", f"#!{self.engine_python}\n{_SERVE}", mode=0o755)
        npu_smi = f'STANDIN_HOST="{self.folder}" exec "{python}" -I -S "{_STANDIN}/npu_smi.py" "$@"'
        write(venv / "bin/npu-smi", f"#!/bin/sh\n{npu_smi}\n", mode=0o755)
        self.engine_python.symlink_to(python)
        versions = {"vllm_ascend": RELEASE, **release.stack}
        write(self.folder / "cann/aarch64-linux/ascend_toolkit_install.info", f"version={versions['cann']}\n")

        for name in ("vllm_ascend", "vllm", "torch", "torch_npu"):
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {versions[name]}\n"
            write(site / f"{name}-{versions[name]}.dist-info/METADATA", metadata)
            write(site / name / "__init__.py", "")
        write(site / "torch/__init__.py", "class npu:\n    device_count = lambda: 1\n")
        write(site / "torch_npu/op_plugin/atb/_atb_ops.py", "def _register_atb_extensions(): pass\n")
        write(site / "vllm/entrypoints/cli/main.py", _SERVE)
        (site / "standin").symlink_to(_STANDIN)

        # A run refuses any setting that the installed engine's source does not read.
        snapshot = shipped().nearest(release.version)
        assert snapshot
        for package in ("vllm_ascend", "vllm"):
            lines = []
            for section, *keys in sorted(shipped().known(package, snapshot)):
                if section == "serve":
                    lines.append(f"parser.add_argument('--{keys[0]}')")
                else:
                    lines.append(section + "".join(f".get({key!r})" for key in keys))
            write(site / package / "engine/settings.py", "\n".join(lines))
        write(site / "vllm_ascend/platform.py", "")
        write(site / "vllm_ascend/_version.py", f"__version__ = {RELEASE!r}\n")

    def _write_models(self) -> None:
        catalog = {}
        for name, facts in MODELS.items():
            folder = self.folder / "models" / name
            write_weights(folder, facts["experts"])
            catalog[name] = {"source": str(folder), "heads": 16, "layers": 16, **facts}
        write(self.project / "matrices/models.yaml", json.dumps({"models": catalog}))


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    path.chmod(mode)
