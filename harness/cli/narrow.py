"""`npu-matrix narrow ID`, and `narrow --case ID` for `git bisect run`."""

import argparse
import contextlib
import io
import json
import os
import shlex
import sys
import time
from pathlib import Path

import pytest

from harness.cli.run import run_pytest
from harness.diagnose.narrow import Answer, Narrowing, answer
from harness.engines.detect import open_engine, open_other_engine, open_platform
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.matrix.loading import load_matrices
from harness.planning.options import ENGINE_OPTIONS, SPEED_OPTIONS, declare, engine_options, to_argv
from harness.planning.planner import Planner
from harness.results.record import CaseResult, load_run
from harness.results.verdict import bad_checks, case_verdict
from harness.terminal import printable

_PASSED_ON = ("--matrix", *ENGINE_OPTIONS, *SPEED_OPTIONS, "--tier", "--cold", "--cards", "--baselines")
# For `git bisect run`, which takes pytest's 1 for "could not be judged" and its 2 to 5 as bad commits.
_BISECT_CODES: dict[Answer, int] = {"passes": 0, "fails": 1, "unclear": 125}
_ABORT = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("id", nargs="?", metavar="ID", help="a case that fails")
    which.add_argument(
        "--case", metavar="ID", help="only run this case, and exit as `git bisect run` expects: 0, 1 or 125"
    )
    parser.add_argument(
        "--like", type=Path, metavar="RUN", help="with --case: only this run's failure is bad"
    )
    parser.add_argument(
        "--project", type=Path, metavar="DIR", help="the folder with your suites, matrices and waivers"
    )
    declare(parser.add_argument, *_PASSED_ON, "--results")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    if not arguments.case:
        if arguments.like or arguments.project:
            raise HarnessError("--like and --project go with --case.")
        return _narrow(arguments, _Launches(arguments))
    try:
        said = _answer_for_bisect(arguments)
    except (HarnessError, OSError) as error:
        print(printable(f"npu-matrix narrow: {error}"), file=sys.stderr)
        return _ABORT  # with the usual status of an error, every commit would be marked bad
    print(json.dumps({"answer": said}) if arguments.json else f"{arguments.case}: {said}")
    return _BISECT_CODES[said]


def _answer_for_bisect(arguments: argparse.Namespace) -> Answer:
    """Run the case once. Raise HarnessError if no commit could give an answer."""
    like = None
    if arguments.like:
        like = _failure_in(arguments.like, arguments.case)
    if arguments.against:  # it is the same at every commit
        options = engine_options(arguments)
        open_other_engine(options, arguments.against, open_platform(options))
    if arguments.project:
        os.chdir(arguments.project)
    try:
        result = _Launches(arguments).run(arguments.case)
    except HarnessError as error:  # as at a commit whose engine cannot be imported
        print(printable(str(error)), file=sys.stderr)
        return "unclear"
    if like:
        followed = bad_checks(like)[0].name
        if followed not in [*result.not_run, *(check.name for check in result.checks)]:
            raise HarnessError(
                f"{arguments.like} failed in {followed}, and no suite here has that check. "
                "Name the folder that has your suites with --project."
            )
    return answer(result, like)


def _narrow(arguments: argparse.Namespace, launches: "_Launches") -> int:
    engine = open_engine(engine_options(arguments))
    planner = Planner(load_matrices(arguments.matrix), engine, arguments.cards)
    original = planner.case(arguments.id)
    first = launches.run(original.id)
    state = case_verdict(first).state
    if state == "passed":
        raise HarnessError(f"{original.id} passed here, so there is no failure to narrow.")
    # A crash counts whatever its class, unless the host is to blame.
    crashed = first.cause and first.cause.kind != "infrastructure"
    if state not in ("failed", "waived") and not crashed:
        said = next((check.message for check in first.checks if check.message), "it was skipped")
        raise HarnessError(f"{original.id} could not be judged, so there is nothing to narrow: {said}")

    def attempt(case: Case) -> Answer:
        return answer(launches.run(case.id), first)

    narrowing = Narrowing(planner, original, attempt)
    smallest = narrowing.smallest()
    conclusion = f"{bad_checks(first)[0].name} of {smallest.model_name} {narrowing.conclusion(smallest)}"
    again = ["npu-matrix", "narrow", "--case", smallest.id, f"--like={launches.folder / smallest.id}"]
    again.append(f"--project={Path.cwd()}")  # it is run in the engine's checkout
    bisect = shlex.join(["git", "bisect", "run", *again, *launches.options])
    reproduce = launches.results[smallest.id].reproduce
    if arguments.json:
        tried = [{"id": result.id, "outcome": result.outcome} for result in launches.results.values()]
        found = {"conclusion": conclusion, "case": smallest.id, "launches": tried}
        print(json.dumps({**found, "reproduce": reproduce, "bisect": bisect}, indent=2))
    else:
        print(printable(f"{conclusion}.\nLaunches: {len(launches.results)}"))
        print(printable(f"Reproduce: {reproduce}\nBisect: {bisect}"))
    return 0


def _failure_in(run: Path, case_id: str) -> CaseResult:
    for result in load_run(run).cases:
        if result.id == case_id and bad_checks(result):
            return result
    raise HarnessError(f"{run} shows no failure of {case_id}.")


class _Launches:
    """Runs one case at a time, each into a folder of its own."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        new = Path("results", f"narrow-{time.strftime('%Y%m%d-%H%M%S')}")
        self.folder: Path = arguments.results or new.absolute()
        self.results: dict[str, CaseResult] = {}
        self.options = to_argv(arguments, *_PASSED_ON)

    def run(self, case_id: str) -> CaseResult:
        folder, said = self.folder / case_id, io.StringIO()
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            code = run_pytest([f"--case={case_id}", f"--results={folder}", *self.options])
        if code == pytest.ExitCode.INTERRUPTED and "error during collection" not in said.getvalue():
            raise KeyboardInterrupt
        if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            raise HarnessError(f"{case_id} could not be run:\n{said.getvalue().strip()}")
        self.results[case_id] = load_run(folder).cases[0]
        return self.results[case_id]
