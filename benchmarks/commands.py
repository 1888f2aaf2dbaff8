"""Times each command on an input of the usual size and one ten times that: python -m benchmarks.commands

Each figure is the best of three runs. Commands that need cards get a stand-in host.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness.files import SHIPPED
from harness.matrix.loading import matrix_files
from harness.results.record import Run
from harness.testing import StandinHost

SCALES = (1, 10)
STANDIN_CASES = 5
LOG_LINE = (
    "(EngineCore pid=7) INFO 01-02 10:00:00 [loggers.py:259] Engine 000: Running: 32 reqs, Waiting: 4\n"
)


def best_of_three(*words: object) -> float:
    program, *arguments = map(str, words)
    seconds = []
    for _ in range(3):
        began = time.monotonic()
        done = subprocess.run(
            [Path(sys.executable).with_name(program), *arguments], cwd=SHIPPED, capture_output=True, text=True
        )
        seconds.append(time.monotonic() - began)
        if done.returncode:
            sys.exit(f"{words}: {done.stdout}{done.stderr}")
    return min(seconds)


def copy_matrices(folder: Path, copies: int) -> None:
    """Each copy has its own name and seed, so that no case repeats another."""
    folder.mkdir()
    for path in matrix_files([SHIPPED / "matrices"]):
        text = re.sub(r"^name:.*\n", "", path.read_text(), flags=re.MULTILINE)
        for copy in range(copies):
            axes = f"axes:\n  copy: {{c{copy}: {{serve: {{seed: {copy}}}}}}}\n"
            named = f"name: {path.stem}\n" + text.replace("axes:\n", axes, 1)
            (folder / f"{path.stem}-{copy}.yaml").write_text(named)


def write_upstream_files(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        command = [
            "--tensor-parallel-size",
            "4",
            "--max-model-len",
            str(4096 + number),
            "--port",
            "$SERVER_PORT",
        ]
        case = {"name": f"case{number}", "model": "org/model", "envs": {}, "server_cmd": command}
        (folder / f"case{number}.yaml").write_text(json.dumps({"test_cases": [case]}))


def large_run(count: int) -> Run:
    """Return the record of a run on eight cards, in which one case in seven failed."""
    axes: dict[str, list[str | int]] = {
        "model": [f"model_{letter}" for letter in "abcdefgh"],
        "parallel": ["tp1", "tp2", "tp2_ep", "dp2_ep", "dp2_tp2_ep", "pp2", "tp4"],
        "graph": ["eager", "acl", "acl_decode", "acl_full"],
        "sleep": [0, 1, 2],
        "nz": [0, 1, 2],
    }
    cases = []
    for number, labels in zip(range(count), itertools.product(*axes.values()), strict=False):
        outcome = "passed" if number % 7 else "failed"
        score = {"task": "gsm8k", "metric": "exact_match", "score": 0.8, "baseline": 0.8, "passed": True}
        score |= {"items_used": 200, "items_total": 1319, "interval": (-0.02, 0.02)}
        checks = [{"name": "test_accuracy", "outcome": outcome, "scores": [score]}]
        started = 100.0 * (1 + number // 8)
        case: dict[str, object] = {
            "id": "-".join(map(str, labels)),
            "matrix": "demo",
            "reproduce": "pytest",
            "checks": checks,
        }
        case |= {"axes": dict(zip(axes, labels, strict=True)), "outcome": outcome, "cards": [number % 8]}
        cases.append(case | {"started": started, "ended": started + 90})
    run = {"backend": "ascend", "soc": "a2", "release": "0.23.0", "started": 100.0, "ended": started + 90}
    return Run.model_validate(run | {"cases": cases, "spaces": [{"matrix": "demo", "axes": axes}]})


def seconds_per_case(host: StandinHost, cases: int) -> float:
    values = {f"s{number}": {"serve": {"seed": number}} for number in range(cases)}
    matrix = f"axes: {json.dumps({'model': 'toy', 'seed': values})}"
    began = time.monotonic()
    run = host.pytest(matrix, "-n0", suite="def test_up(server): assert server.name")
    if run.exit_code:
        sys.exit(run.output)
    return (time.monotonic() - began) / cases


def timings(folder: Path, scale: int) -> Iterator[tuple[str, float]]:
    matrices, log, run, upstream = (folder / name for name in ("matrices", "server.log", "run", "upstream"))
    copy_matrices(matrices, scale)
    log.write_text(LOG_LINE * 100_000 * scale + "RuntimeError: NPU out of memory.\n")
    large_run(200 * scale).save(run)
    write_upstream_files(upstream, 70 * scale)
    ascend = (f"--matrix={matrices}", "--backend=ascend")

    yield "--help", best_of_three("npu-matrix", "--help")
    yield "plan (the shipped matrices)", best_of_three("npu-matrix", "plan", *ascend)
    yield "plan --tier weekly --json", best_of_three("npu-matrix", "plan", *ascend, "--tier=weekly", "--json")
    yield "lint", best_of_three("npu-matrix", "lint", matrices)
    yield "pytest --collect-only", best_of_three("pytest", "--collect-only", "-q", *ascend)
    yield (
        "shards --tier nightly",
        best_of_three("npu-matrix", "shards", *ascend, "--tier=nightly", f"--out={folder}/plan"),
    )
    yield "report (200 cases)", best_of_three("npu-matrix", "report", run, f"--out={folder}/report")
    yield "triage (10 MB)", best_of_three("npu-matrix", "triage", log)
    yield "import (70 files)", best_of_three("npu-matrix", "import", upstream, f"--out={folder}/imported")
    yield "one stand-in case (of 5)", seconds_per_case(StandinHost(folder / "host"), STANDIN_CASES * scale)


def main() -> None:
    columns = []
    for scale in SCALES:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(dict(timings(Path(folder), scale)))
    usual, large = columns
    for name, seconds in usual.items():
        print(f"{name:30} {seconds:5.2f} s, and {large[name]:5.2f} s at ten times the size")


if __name__ == "__main__":
    main()
