"""The verdict on a check, a case and a run. Everything that shows or acts on an outcome reads it here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from harness.errors import HarnessError, counted
from harness.platforms.platform import EMULATED
from harness.results.record import CaseResult, CheckResult, Run

State = Literal["failed", "error", "waived", "skipped", "passed"]
STATES: tuple[State, ...] = ("failed", "error", "waived", "skipped", "passed")  # the worst first
RED: tuple[State, ...] = ("failed", "error")

LABEL_CHECK = "test_label"
EMULATED_WARNING = "This ran on an emulated device, not on an NPU."

_NAMES_SHOWN = 3
_GAPS_SHOWN = 6


def check_state(check: CheckResult) -> State:
    """Return the check's outcome, or "waived" if all that it found is known."""
    if check.waiver and check.outcome in RED:
        return "waived"
    return check.outcome


def bad_checks(case: CaseResult) -> list[CheckResult]:
    """Return the checks that found the engine wrong, then those that could not judge it, then the waived."""
    bad = [check for check in case.checks if check.outcome in RED]
    return sorted(bad, key=lambda check: (bool(check.waiver), STATES.index(check.outcome)))


def settle(case: CaseResult, *, finished: bool) -> None:
    """Set the case's outcome and waiver from its checks. `finished`: every selected check has a result."""
    states = {check_state(check) for check in case.checks}
    if states and not finished:
        states.add("error")  # a case that was cut short has not passed
    case.waiver = None
    if "failed" in states:
        case.outcome = "failed"
    elif "error" in states:
        case.outcome = "error"
    elif "waived" in states:
        case.outcome = "failed"
        case.waiver = "; ".join(dict.fromkeys(check.waiver for check in case.checks if check.waiver))
    elif "passed" in states:
        case.outcome = "passed"
    else:
        case.outcome = "skipped"


@dataclass(frozen=True)
class CaseVerdict:
    """How one case ended, and what about it was not judged."""

    state: State
    not_judged: tuple[str, ...]

    @property
    def red(self) -> bool:
        return self.state in RED

    @property
    def whole(self) -> bool:
        """Return whether it passed with nothing left out."""
        return self.state == "passed" and not self.not_judged


def case_verdict(case: CaseResult) -> CaseVerdict:
    """Return the verdict on a settled case."""
    state: State = case.outcome
    if case.waiver and case.outcome in RED:
        state = "waived"
    gaps = []
    skipped = []
    for check in case.checks:
        gaps += check.not_judged
        if check.outcome == "skipped" and not check.not_judged:
            skipped.append(check.name)
        if check.reruns:
            gaps.append(f"{check.name} needed a rerun")
    if state == "waived":
        gaps.append(f"{_some([check.name for check in bad_checks(case)])} waived")
    if skipped:
        gaps.append(f"{_some(skipped)} skipped")
    if case.not_run:
        gaps.append(f"{_some(case.not_run)} not run")
    return CaseVerdict(state, tuple(dict.fromkeys(gaps)))


@dataclass(frozen=True)
class RunVerdict:
    """How one run ended, or several together."""

    green: bool
    headline: str
    counts: dict[State, int]  # of cases, the worst first
    errors: tuple[str, ...]  # outside any case
    not_judged: tuple[str, ...]
    emulated: bool

    @property
    def whole(self) -> bool:
        """Return whether it is green with nothing left out."""
        return self.green and not self.not_judged

    @property
    def line(self) -> str:
        """Return the whole verdict as one line of text."""
        sentences = [f"{self.headline}."]
        if self.not_judged:
            sentences.append(f"Not judged in full: {_some(self.not_judged, _GAPS_SHOWN, '; ')}.")
        if self.emulated:
            sentences.append(EMULATED_WARNING)
        return " ".join(sentences)


def run_verdict(*runs: Run) -> RunVerdict:
    """Return the verdict on these runs together."""
    verdicts: list[CaseVerdict] = []
    errors = []
    gaps = []
    for run in runs:
        verdicts += map(case_verdict, run.cases)
        errors += run.errors
        gaps += run.not_judged
        if run.recording:
            gaps.append("--record turns the accuracy gate off")
    states = Counter(verdict.state for verdict in verdicts)
    cases_by_gap: Counter[str] = Counter()
    for verdict in verdicts:
        if not verdict.red:
            cases_by_gap.update(verdict.not_judged)
    for gap, count in cases_by_gap.most_common():
        gaps.append(f"{gap} ({counted(count, 'case')})")

    green = False
    cases = counted(len(verdicts), "case")
    if red := states["failed"] + states["error"]:
        headline = f"{red:,} of {cases} did not pass"
    elif any(run.ended is None for run in runs):
        reached = sum(bool(case.checks) for run in runs for case in run.cases)
        headline = f"Cut short after {reached:,} of {cases}"
    elif errors:
        headline = f"The run had {counted(len(errors), 'error')} outside its cases"
    elif not (states["passed"] or states["waived"]):
        headline = "No case was judged"
    else:
        green = True
        headline = _green_headline(verdicts)
    return RunVerdict(
        green=green,
        headline=headline,
        counts={state: states[state] for state in STATES if states[state]},
        errors=tuple(errors),
        not_judged=tuple(dict.fromkeys(gaps)),
        emulated=any(run.soc == EMULATED for run in runs),
    )


def _green_headline(verdicts: Sequence[CaseVerdict]) -> str:
    states = Counter(verdict.state for verdict in verdicts)
    headline = f"{counted(len(verdicts), 'case')} passed"
    if states["passed"] < len(verdicts):
        headline = f"{states['passed']:,} of {headline}"
    if in_part := states["passed"] - sum(verdict.whole for verdict in verdicts):
        headline += f" ({in_part:,} only in part)"
    for state in ("waived", "skipped"):
        if states[state]:
            headline += f", {states[state]:,} {state}"
    return headline


def why_not_exercised(case: CaseResult, run: Run) -> str:
    """Return why the case does not count towards coverage, or "" if it does."""
    verdict = case_verdict(case)
    if case.expect != "pass":
        return "its case only expects a refusal"
    if verdict.state == "skipped":
        return "its case was skipped"
    if verdict.state == "error":
        return "its case could not be judged"
    if not verdict.red and verdict.not_judged:
        return f"its case was not judged in full: {verdict.not_judged[0]}"
    if not verdict.red and run.recording:
        return "its case was only recorded"
    if not any(check.name == LABEL_CHECK and check.outcome == "passed" for check in case.checks):
        return "its case did not prove its label"
    return ""


def full_durations(run: Run) -> dict[str, float]:
    """Return seconds by case ID, for the cases that say how long their next run will take."""
    seconds = {}
    for case in run.cases:
        typical = case_verdict(case).state == "passed" and not case.not_run and not run.recording
        if typical and case.seconds:
            seconds[case.id] = round(case.seconds, 2)
    return seconds


def require_fit_for_baseline(run: Run) -> None:
    """Raise HarnessError unless the run shows that every server that it measured was healthy.

    A check may have been skipped or left something unjudged: the first recording has nothing to compare with.
    """
    if not run.recording:
        raise HarnessError("the run was not made with --record, so it may not have scored every item.")
    if run.ended is None:
        raise HarnessError("the run was cut short, or is still going. Record it to the end.")
    for case in run.cases:
        state = case_verdict(case).state
        bad = bad_checks(case) or [check for check in case.checks if check.reruns]
        if bad or state in RED:
            checks = ", ".join(check.name for check in bad) or "its checks"
            raise HarnessError(
                f"{case.id} did not pass {checks}. A baseline must come from a healthy run, with no waiver. "
                "Fix the failure, or record a case that passes with --case."
            )
        skipped = [check.name for check in case.checks if check.outcome == "skipped"]
        if case.not_run or state == "skipped" or LABEL_CHECK in skipped:
            missing = ", ".join(case.not_run or skipped) or "any check"
            raise HarnessError(
                f"the run is partial: {case.id} did not run {missing}, so nothing shows "
                "that its server was healthy. Record with all of a case's checks."
            )
    verdict = run_verdict(run)
    if not verdict.green:
        raise HarnessError(
            f"a baseline must come from a healthy run, and this is not one. {verdict.headline}. "
            + " ".join(verdict.errors)
        )


def _some(names: Sequence[str], shown: int = _NAMES_SHOWN, separator: str = ", ") -> str:
    text = separator.join(names[:shown])
    if len(names) > shown:
        text += f" and {len(names) - shown} more"
    return text
