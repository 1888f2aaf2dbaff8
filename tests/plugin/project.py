"""Runs `npu-matrix` in this process, on checks that need no server. A run takes a fraction of a second."""

import contextlib
import io
import re
import signal
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness.cli.main import main
from harness.engines.ascend.engine import AscendEngine
from harness.files import write_atomically
from harness.platforms.ascend import AscendPlatform
from harness.platforms.platform import Card
from harness.results.record import load_run

MATRIX = """
backend: ascend
models:
  m: {source: org/m, heads: 8, experts: 0, dtype: bfloat16}
axes: {model: m, parallel: [tp1, tp2]}
cover: all
"""
# In place of the packaged suites, which need a server.
PACKAGED = {
    "test_label.py": "import pytest\n@pytest.mark.check(order=10)\ndef test_label(case): pass",
    "test_accuracy.py": "import pytest\n@pytest.mark.check(order=60)\ndef test_accuracy(case): pass",
}
POOLS = "pools: {a2: {label: two, cards: 2, soc: a2, release: 0.23.0}}"


class TwoCards(AscendPlatform):
    def cards(self):
        return [Card(id=number, lock_name=f"card{number}", memory_mb=65536) for number in range(2)]


class NoEngine(AscendEngine):
    """Plans as Ascend does, and has nothing to prepare."""

    def __init__(self, options):
        options = replace(options, release="0.23.0", soc="a2", planning_only=True)
        super().__init__(options, TwoCards(options))
        self.platform.emulated = options.emulate

    def describe(self):
        return {"vllm-ascend": "0.23.0"}

    def prepare(self, progress):
        pass

    def fetch_model(self, case, progress):
        return Path()


@dataclass
class Result:
    exit_code: int
    output: str
    folder: Path

    @property
    def record(self):
        return load_run(self.folder)

    @property
    def cases(self):
        return {case.id: case for case in self.record.cases}

    @property
    def verdict(self):
        """Return the summary's last line."""
        [line] = re.findall(r"^(?:GREEN|RED): .*", self.output, re.MULTILINE)
        return line

    @property
    def junit_is_red(self):
        suite = ElementTree.parse(self.folder / "junit.xml").find("testsuite")
        return (suite.get("failures"), suite.get("errors")) != ("0", "0")


class Project:
    def __init__(self, folder, monkeypatch):
        self.folder = folder / "project"
        self._root = folder
        self.write("matrices/m.yaml", MATRIX)
        self.write(".github/pools.yaml", POOLS)
        for name, text in PACKAGED.items():
            write_atomically(folder / "packaged" / name, text)
        monkeypatch.setattr("harness.selection.PACKAGED", folder / "packaged")
        for module in ("harness.plugin.session", "harness.cli.narrow"):
            monkeypatch.setattr(f"{module}.open_engine", NoEngine)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setenv("NPU_MATRIX_CACHE", str(folder / "cache"))
        monkeypatch.setenv("PYTEST_PLUGINS", "")  # so one process, with no xdist
        monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:unraisableexception")  # which collects all our garbage
        monkeypatch.chdir(self.folder)

    def write(self, name, text):
        write_atomically(self.folder / name, textwrap.dedent(text))

    def run(self, *words, suite=None):
        """Run `npu-matrix run`, with `suite` as one of the project's own."""
        if suite:
            self.write("suites/test_own.py", f"import pytest\n{textwrap.dedent(suite)}")
        result = self.command("run", *words)
        for word in words:
            if word.startswith("--results="):
                result.folder = self.folder / word.removeprefix("--results=")
        return result

    def command(self, *words):
        output = io.StringIO()
        modules = set(sys.modules)
        handler = signal.getsignal(signal.SIGTERM)
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                code = main(list(words))
        finally:
            signal.signal(signal.SIGTERM, handler)
            self._forget_suites(modules)
        return Result(code, output.getvalue(), self.folder / "results/latest")

    def _forget_suites(self, known):
        for name in sys.modules.keys() - known:
            if str(self._root) in repr(getattr(sys.modules[name], "__spec__", "")):
                del sys.modules[name]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with two cases, m-tp1 and m-tp2, and two packaged checks that pass."""
    return Project(tmp_path, monkeypatch)
