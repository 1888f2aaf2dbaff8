import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--real"], marks=pytest.mark.engine)], ids=["standin", "vllm"]
)
def test_killing_any_process_leaks_nothing_and_passes_nothing(options):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long to hold a server's sockets
        command = [sys.executable, "-m", "benchmarks.chaos", "--only=SIGKILL", f"--folder={folder}", *options]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "5 faults of 5 kinds" in done.stdout
