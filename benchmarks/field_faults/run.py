"""Scores the shipped checks on re-created bugs: python -m benchmarks.field_faults.run --batch 1

Each fault's case runs in the nightly tier with every check. The first red check is run again without the
fault, and counts only if it passes there. A missed fault is then shown to be live by its report's trigger.
Results add up in --folder, so the same command goes on where --limit or Ctrl-C stopped it.
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.faults.run import run_pytest
from benchmarks.field_faults.catalog import BATCHES, FAULTS
from harness.results.record import CaseResult, load_run

_HERE = Path(__file__).parent
_SUITES = _HERE.parents[1] / "suites"
_TRIGGERS = _HERE / "test_triggers.py"


def build_matrix(names: Sequence[str], *, planted: bool) -> dict[str, Any]:
    """Return a matrix with one case for each fault. The checks see a matrix like any other."""
    variants, cases = {}, []
    for name in names:
        setup = FAULTS[name].setup
        serve = dict(setup.serve)
        if planted:
            serve["default-chat-template-kwargs"] = {"field_fault": name}  # only the plugin reads it
        variants[name] = {"serve": serve}
        cases.append({"model": setup.model, "parallel": setup.parallel, "sleep": setup.sleep, "fault": name})
    models = sorted({FAULTS[name].setup.model for name in names})
    return {
        "backend": "cpu",
        "axes": {"model": models, "parallel": ["tp1"], "graph": ["eager"], "sleep": [0], "fault": variants},
        "cover": "none",
        "include": cases,
        "serve": {"max-num-batched-tokens": 128},  # as in the shipped CPU matrices
        "env": {"PYTHONPATH": str(_HERE / "injected")},
    }


class Stage:
    """The pytest runs of one kind, each in a numbered folder, and their finished cases by fault."""

    def __init__(self, folder: Path, *, planted: bool) -> None:
        self._folder = folder
        self._planted = planted
        self._logs: dict[str, str] = {}
        self.cases: dict[str, CaseResult] = {}
        for record in sorted(folder.glob("*/results/results.json")):
            self._read(record.parent)

    def run(self, names: Sequence[str], arguments: Sequence[object], limit: int) -> int:
        """Run up to `limit` of the cases that have no result yet, and return how many."""
        names = [name for name in names if name not in self.cases][:limit]
        if names:
            piece = self._folder / f"{len(list(self._folder.glob('*'))):03}"
            piece.mkdir(parents=True)
            matrix = piece / "matrix.yaml"
            matrix.write_text(json.dumps(build_matrix(names, planted=self._planted)))
            run_pytest([*arguments, "--tier=nightly", f"--matrix={matrix}"], piece / "results")
            self._read(piece / "results")
        return len(names)

    def failures(self, name: str) -> dict[str, str]:
        """Return the first line of each check that was red."""
        lines = {}
        for check in self.cases[name].checks:
            if check.outcome in ("failed", "error") and not check.message.startswith("not run"):
                lines[check.name] = check.message.partition("\n")[0]
        return lines

    def logged(self, name: str, event: str) -> bool:
        return f"field fault {event}" in self._logs[name]

    def _read(self, results: Path) -> None:
        run = load_run(results)
        for case in run.cases:
            if case.outcome in ("passed", "failed") or (run.ended and case.outcome == "error"):
                name = str(case.axes["fault"])
                logs = (results / "cases" / case.id).glob("*.log")
                self.cases[name] = case
                self._logs[name] = "".join(log.read_text(errors="replace") for log in logs)


class Score:
    """Decides from the three stages what became of each fault."""

    def __init__(self, folder: Path) -> None:
        self.checks = Stage(folder / "checks", planted=True)
        self.controls = Stage(folder / "controls", planted=False)
        self.triggers = Stage(folder / "triggers", planted=True)

    def run(self, names: Sequence[str], limit: int) -> None:
        limit -= self.checks.run(names, [_SUITES], limit)
        if not self.checks.cases.keys() >= set(names):
            return
        red = [name for name in names if self._first_failure(name) and name not in self.controls.cases]
        checks = {re.split(r"\W", self._first_failure(name))[0] for name in red}
        limit -= self.controls.run(red, [_SUITES, "-k", " or ".join(sorted(checks))], limit)
        missed = [name for name in names if self.judge(name)[0] == "unproven"]
        self.triggers.run(missed, [_TRIGGERS], limit)

    def judge(self, name: str) -> tuple[str, str]:
        """Return one of caught, missed, unproven, broken and pending, with the evidence."""
        if name not in self.checks.cases or (self._first_failure(name) and name not in self.controls.cases):
            return "pending", ""
        if not self.checks.logged(name, "installed"):
            return "broken", "the plant was never installed"
        if check := self._first_failure(name):
            if any(one.name == check and one.outcome == "passed" for one in self.controls.cases[name].checks):
                return "caught", f"{check}: {self.checks.failures(name)[check]}"
            return "broken", f"{check} does not pass without the fault either"
        if name not in self.triggers.cases:
            return "unproven", "no check caught it, and its trigger has not run yet"
        if not (self.triggers.failures(name) and self.triggers.logged(name, "triggered")):
            return "broken", "its own trigger does not show it"
        if self.checks.logged(name, "triggered"):
            return "missed", "the checks triggered it and did not notice"
        return "missed", "no check triggered it"

    def _first_failure(self, name: str) -> str:
        """Return the name of the first red check, unless the fault cannot be its cause."""
        if not self.checks.logged(name, "triggered"):
            return ""
        return next(iter(self.checks.failures(name)), "")


def show_triggers(names: Sequence[str], folder: Path, limit: int) -> int:
    """Print whether each trigger fails with its plant and passes without it. Return 1 unless all do."""
    planted = Stage(folder / "triggers", planted=True)
    healthy = Stage(folder / "healthy-triggers", planted=False)
    limit -= planted.run(names, [_TRIGGERS], limit)
    healthy.run(names, [_TRIGGERS], limit)
    live = 0
    for name in names:
        if name not in planted.cases or name not in healthy.cases:
            print(f"{name}: pending")
        elif alarms := healthy.failures(name):
            print(f"{name}: fails without the plant. {' '.join(alarms.values())}")
        elif planted.failures(name) and planted.logged(name, "triggered"):
            print(f"{name}: live. {' '.join(planted.failures(name).values())}")
            live += 1
        else:
            print(f"{name}: not live")
    return int(live < len(names))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=f"any of {', '.join(FAULTS)}")
    parser.add_argument("--batch", type=int, choices=BATCHES, help="default: all, unless faults are named")
    parser.add_argument("--folder", type=Path, required=True, help="for results; a new one starts afresh")
    parser.add_argument("--limit", type=int, default=1000, help="stop after this many cases")
    parser.add_argument("--triggers", action="store_true", help="test the plants instead of the checks")
    given = parser.parse_args()
    names = [*given.faults, *BATCHES.get(given.batch, ())] or list(FAULTS)
    if unknown := set(names) - set(FAULTS):
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    if given.triggers:
        return show_triggers(names, given.folder.resolve(), given.limit)

    score = Score(given.folder.resolve())
    score.run(names, given.limit)
    verdicts = []
    for name in names:
        verdict, evidence = score.judge(name)
        verdicts.append(verdict)
        print(f"{name}: {verdict}. {evidence}")
        if verdict == "missed":
            print(f"    {FAULTS[name].symptom} {FAULTS[name].link}")
    counts = [f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts))]
    print(f"Of {len(names)}: {', '.join(counts)}")
    return int(not set(verdicts) <= {"caught", "missed"})


if __name__ == "__main__":
    sys.exit(main())
