"""What is public is documented, and the shipped suites need nothing else."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import harness.api
import harness.testing
from harness.testing.host import write

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/writing-checks.md").read_text(encoding="utf-8")


def find(folder, pattern):
    """Return the pattern's group, wherever it begins a line of the folder's code."""
    found = []
    for file in sorted((ROOT / folder).rglob("*.py")):
        found += re.findall(f"^{pattern}", file.read_text(encoding="utf-8"), re.M)
    return found


def imports(folder, package):
    return set(find(folder, rf" *(?:from|import) ({package}\b[\w.]*)"))


def test_the_shipped_suites_import_only_the_api():
    assert imports("suites", "harness") == {"harness.api"}


@pytest.mark.parametrize(("folder", "other"), [("tests", "benchmarks"), ("benchmarks", "tests")])
def test_tests_and_benchmarks_do_not_import_each_other(folder, other):
    assert not imports(folder, other)


def test_no_class_name_is_used_twice():
    counts = Counter(find("harness", r"class (\w+)[(:]"))
    assert not [name for name, count in counts.items() if count > 1]


@pytest.mark.parametrize("module", [harness.api, harness.testing], ids=["api", "testing"])
def test_every_public_name_is_in_the_manual(module):
    assert not [name for name in module.__all__ if not re.search(rf"`{name}\b", MANUAL)]


def test_the_worked_example_passes_its_own_tests(tmp_path):
    for path, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", MANUAL, re.S):
        write(tmp_path / path, code)
    command = [sys.executable, "-m", "pytest", "-p", "harness.plugin", "--strict-markers", "tests"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 passed" in done.stdout


def test_the_fakes_refuse_what_they_would_otherwise_drop():
    with pytest.raises(TypeError, match=r"no limit 'max_modle_len'\. Did you mean 'max_model_len'"):
        harness.testing.FakeServer(max_modle_len=4096)
    with pytest.raises(TypeError, match="give `parallel` one value"):
        harness.testing.make_case(parallel=["tp1", "tp2"])
