"""Other projects and other plugins work beside us."""

import os
import re
import subprocess
import sys

from harness.testing import StandinHost
from harness.testing.host import write

SUITE = """
    import os, signal
    from pathlib import Path

    def first_time(name):
        new = not Path(name).exists()
        Path(name).touch()
        return new

    def test_crash(case):
        if case.cards == 2 and first_time("crashed"):
            os.kill(os.getpid(), signal.SIGKILL)

    def test_flaky(case):
        assert case.cards == 2 or not first_time("failed")
        import measured_by_workers
"""


def test_a_project_with_a_harness_package_of_its_own_is_left_alone(tmp_path):
    write(tmp_path / "harness/__init__.py", "THEIRS = True")
    write(tmp_path / "test_theirs.py", "import harness\ndef test_it(): assert harness.THEIRS")
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    others = ["-pno:hypothesispytest", "-pno:anyio"]  # slow to load
    command = [sys.executable, "-m", "pytest", *others]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"If the entry point is stale, install again.\n{done.stdout}{done.stderr}"
    assert "npu-matrix" in done.stdout  # among the plugins


def test_coverage_and_reruns_work_on_the_workers(tmp_path):
    host = StandinHost(tmp_path, cards=4)
    host.env["PYTEST_PLUGINS"] = ""
    write(host.project / "measured_by_workers.py", "RAN = True\n")
    matrix = "axes: {model: toy, parallel: [tp1, tp2]}"

    plugins = ["-pxdist", "-ppytest_cov", "-prerunfailures"]  # by the names that they look for
    run = host.pytest(matrix, *plugins, "--cov=.", "--reruns=1", suite=SUITE)

    assert run.exit_code == 0, run.output
    assert "created: 2/2 workers" in run.output
    assert run.outcomes == {"toy-tp1": "passed", "toy-tp2": "passed"}
    assert "test_crash needed a rerun (1 case)" in run.output
    assert "test_flaky needed a rerun (1 case)" in run.output
    assert re.search(r"measured_by_workers.py +1 +0 +100%", run.output), run.output
