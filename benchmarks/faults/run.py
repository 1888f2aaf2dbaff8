"""Injects faults into real vLLM on the CPU: python -m benchmarks.faults.run [FAULT...]

Exits 1 unless each fault fails the check that it should, with a message that points at the cause,
and each model also passes without a fault.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.faults.catalog import FAULTS, PLAIN_ROPE, Fault, control_settings, settings
from harness.engines.detect import open_engine
from harness.models.generated import generated_model
from harness.platforms.platform import Options
from harness.results.record import CaseResult, load_run

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[1]
# Those that need no baseline.
_SUITES = ("label", "numerics", "sampling", "requests", "features", "soak", "waking")
CHECKS = [_ROOT / "suites" / f"test_{name}.py" for name in _SUITES]


class Verdict(NamedTuple):
    caught: bool
    message: str
    failed_checks: list[str]


def run_pytest(arguments: Sequence[object], results: Path) -> list[CaseResult]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "--backend=cpu", f"--results={results}"]
    env = {**os.environ, "NPU_MATRIX_STALL_SECONDS": "20"}  # so that the hang costs less
    subprocess.run([*command, *map(str, arguments)], cwd=_ROOT, env=env, stdout=sys.stderr)
    return load_run(results).cases


def run_faults(names: Sequence[str], folder: Path, *, controls: bool = True) -> dict[str, CaseResult]:
    """By fault, and for the controls by model. Each fault runs in the first tier that should catch it."""
    cases: dict[str, CaseResult] = {}
    for tier in dict.fromkeys(FAULTS[name].tier for name in names):
        (folder / tier).mkdir(parents=True)
        cases |= _run_tier(
            [name for name in names if FAULTS[name].tier == tier], tier, folder / tier, controls
        )
    return cases


def _run_tier(names: Sequence[str], tier: str, folder: Path, controls: bool) -> dict[str, CaseResult]:
    """The checks see a matrix like any other."""
    faults = {name: FAULTS[name] for name in names}
    variants = {name: settings(fault) for name, fault in faults.items()}
    for model in {fault.model for fault in faults.values()} if controls else ():
        faults[_control(model)] = Fault("Healthy", "", "", model)
        variants[_control(model)] = control_settings(model)
    models = sorted({fault.model for fault in faults.values()})
    axes = ("model", "parallel", "graph", "sleep")
    matrix: dict[str, Any] = {
        "backend": "cpu",
        "models": {PLAIN_ROPE: _plain_rope_model(folder)} if PLAIN_ROPE in models else {},
        "axes": {"model": models, "parallel": ["tp1"], "graph": ["eager"], "sleep": [0], "fault": variants},
        "cover": {tier: "none"},
        "include": [
            {**{axis: getattr(one, axis) for axis in axes}, "fault": name} for name, one in faults.items()
        ],
        "serve": {"max-num-batched-tokens": 128},
        "env": {"PYTHONPATH": str(_HERE / "injected")},
    }
    (folder / "faults.yaml").write_text(json.dumps(matrix))
    suites = [*CHECKS, *[_HERE / "test_usual_oracles.py"] * controls]
    cases = run_pytest([*suites, f"--tier={tier}", f"--matrix={folder / 'faults.yaml'}"], folder / "results")
    return {str(case.axes["fault"]): case for case in cases}


def judge(fault: Fault, case: CaseResult) -> Verdict:
    red = {check.name: check.message for check in case.checks if check.outcome in ("failed", "error")}
    message = red.get(fault.check, "")
    failed = [name for name, text in red.items() if not text.startswith("not run")]
    return Verdict(bool(re.search(fault.says, message)), message, failed)


def _usual_oracles(case: CaseResult, control: CaseResult) -> tuple[bool, bool]:
    """Whether an empty text, and whether other tokens than the healthy server's, give the fault away."""
    seen, healthy = (
        next(check.measured for check in one.checks if "usual" in check.name) for one in (case, control)
    )
    if not seen:  # the requests themselves failed
        return True, True
    return not all(seen["texts"]), seen["tokens"] != healthy["tokens"]


def _control(model: str) -> str:
    return f"none_{model.replace('-', '_')}"


def _plain_rope_model(folder: Path) -> dict[str, str]:
    original = generated_model("deepseek_v2", open_engine(Options("cpu")).python, print)
    (copy := folder / PLAIN_ROPE).mkdir()
    config = json.loads((original / "config.json").read_text())
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0}
    (copy / "config.json").write_text(json.dumps(config))
    for file in original.iterdir():
        if file.name != "config.json":
            (copy / file.name).symlink_to(file)
    return {"source": str(copy), "dtype": "float32"}


def _list_verdicts(names: Sequence[str], cases: dict[str, CaseResult]) -> int:
    """Print a line for each fault, and return 1 if one was missed."""
    missed = False
    for name in names:
        verdict = judge(FAULTS[name], cases[name])
        caught = verdict.caught and cases[name].outcome == "failed"
        print(f"{name}: {'caught' if caught else 'missed'}. {verdict.message}")
        missed |= not caught
    return int(missed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=f"default: all of {', '.join(FAULTS)}")
    parser.add_argument(
        "--no-controls", action="store_true", help="leave out the healthy cases and the table"
    )
    parser.add_argument("--folder", type=Path, help="an empty folder for the matrix and the results")
    given = parser.parse_args()
    names = given.faults or list(FAULTS)
    if unknown := set(names) - set(FAULTS):
        parser.error(f"no such fault: {', '.join(unknown)}")
    folder = given.folder or Path(tempfile.mkdtemp(prefix="npu-matrix-faults-"))
    cases = run_faults(names, folder, controls=not given.no_controls)
    if given.no_controls:
        return _list_verdicts(names, cases)

    print(
        "| Fault | npu-matrix | Non-empty text | 4 x 5 tokens equal | Failed checks |\n|---|---|---|---|---|"
    )
    rows, messages = [], []
    for name in names:
        verdict = judge(FAULTS[name], cases[name])
        rows.append((verdict.caught, *_usual_oracles(cases[name], cases[_control(FAULTS[name].model)])))
        marks = ["caught" if caught else "missed" for caught in rows[-1]]
        print(f"| {name} | {' | '.join(marks)} | {', '.join(verdict.failed_checks)} |")
        messages.append(f"{name}: {verdict.message}")
    print(f"| Of {len(names)} | {' | '.join(str(sum(column)) for column in zip(*rows, strict=True))} | |")
    alarms = [case.id for name, case in cases.items() if name not in FAULTS and case.outcome != "passed"]
    print("", *messages, f"False alarms without a fault: {', '.join(alarms) or 'none'}", sep="\n")
    print(f"Logs: {folder}")
    return int(bool(alarms) or not all(row[0] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
