"""A requirement that no test can make fail may be one that no server can fail."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import harness.checks
import harness.features

CHECKS = [Path(package.__file__).parent for package in (harness.checks, harness.features)]
TESTS = Path(__file__).parent

# They fail no requirement that the others do not, and they start programs.
NOT_RUN = ("test_requirements.py", "test_references.py", "test_fingerprint.py", "test_host.py")


def requirements(file):
    """Yield the lines of each call to a `require` function, and of each failure that is raised directly."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            if name.startswith("require") or name in ("AssertionError", "Findings"):
                yield range(node.lineno, node.end_lineno + 1)


def test_some_test_makes_each_requirement_fail(tmp_path):
    notes = tmp_path / "lines"
    files = [file for file in sorted(TESTS.glob("test_*.py")) if file.name not in NOT_RUN]
    files.append(TESTS.with_name("features"))
    command = [sys.executable, "-m", "pytest", "-p", "tests.checks.failed_lines", "-m", "not engine", *files]
    # Without the harness's own plugins, which take longer to load than these tests take to run.
    command += ["--noconftest", "--override-ini=addopts=", "--assert=plain", "-p", "no:cacheprovider"]
    env = {**os.environ, "FAILED_LINES": str(notes), "PYTEST_PLUGINS": ""}
    done = subprocess.run(command, cwd=TESTS.parents[1], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    failed = set(notes.read_text().splitlines())

    never_failed = []
    for file in sorted(file for folder in CHECKS for file in folder.rglob("*.py")):
        for lines in requirements(file):
            if not any(f"{file}:{line}" in failed for line in lines):
                never_failed.append(f"{file.name}:{lines[0]}")
    assert not never_failed, f"Add a test with pytest.raises that makes these fail: {never_failed}"
