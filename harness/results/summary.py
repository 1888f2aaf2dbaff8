"""The text that a run prints: a line as each case ends, and the closing summary."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from harness.engines.engine import Engine, versions_text
from harness.errors import counted
from harness.results.record import NOT_RUN, CaseResult, Run
from harness.results.verdict import EMULATED_WARNING, STATES, bad_checks, case_verdict, run_verdict
from harness.terminal import printable

_REASONS_SHOWN = 10


class Line(NamedTuple):
    text: str
    colour: Literal["green", "yellow", "red"] | None = None


def header(cases: int, tier: str, engine: Engine) -> list[str]:
    """Return the lines that open a run."""
    stack = versions_text(engine.describe())
    lines = [printable(f"npu-matrix: {counted(cases, 'case')} of the {tier} tier; {stack}")]
    if engine.platform.emulated:
        lines.append(EMULATED_WARNING)
    return lines


def case_headline(case: CaseResult) -> str:
    """Return the line that says how a case ended."""
    checks = counted(len(case.checks), "check")
    return f"{case_verdict(case).state.upper():7} {case.id} ({checks}, {case.seconds:.0f} s)"


def summary(run: Run, folder: Path) -> Iterator[Line]:
    """Yield the closing summary. Its last line is the verdict."""
    verdict = run_verdict(run)
    if verdict.emulated:
        yield Line(EMULATED_WARNING, "yellow")
    for omission in run.left_out[:_REASONS_SHOWN]:
        yield Line(f"left out ({omission.count}): {omission.reason}")
    if unshown := len(run.left_out[_REASONS_SHOWN:]):
        yield Line(f"left out for {unshown} more reasons, which `npu-matrix plan` lists")
    reached = [case for case in run.cases if case.checks]
    for case in sorted(reached, key=lambda case: -STATES.index(case_verdict(case).state)):
        yield from _case_lines(case)
    for notice in run.notices:
        yield Line(notice, "yellow")
    for error in verdict.errors:
        yield Line(error.partition("\n")[0], "red")

    counts: Counter[str] = Counter(case_verdict(case).state for case in reached)
    counts["not reached"] = len(run.cases) - len(reached)
    tally = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
    card_minutes = sum(case.seconds * len(case.cards) for case in run.cases) / 60
    yield Line(f"Cases: {tally}; {card_minutes:.1f} card-minutes. Record: {folder}")
    if not verdict.green:
        yield Line(f"RED: {verdict.line}", "red")
    else:
        yield Line(f"GREEN: {verdict.line}", "green" if verdict.whole else "yellow")


def case_line(case: CaseResult) -> Line:
    """Return the case's headline in the colour of its verdict."""
    verdict = case_verdict(case)
    if verdict.red:
        return Line(case_headline(case), "red")
    return Line(case_headline(case), "green" if verdict.whole else "yellow")


def _case_lines(case: CaseResult) -> Iterator[Line]:
    verdict = case_verdict(case)
    yield case_line(case)
    if case.retried_after:
        yield Line(f"    retried once after: {case.retried_after.title}", "yellow")
    never_ran = 0
    for check in bad_checks(case):
        first_line = _first_line(check.message)
        if first_line.startswith(NOT_RUN):
            never_ran += 1
        else:
            yield Line(f"    {check.name}: {first_line}")
    if never_ran:
        yield Line(f"    {counted(never_ran, 'later check')} could not run")
    if verdict.red:
        yield Line(f"    reproduce: {case.reproduce}")
        return
    if case.waiver:
        yield Line(f"    waived: {case.waiver}")
    for check in case.checks:
        if check.outcome == "skipped":
            yield Line(f"    {check.name} skipped: {_first_line(check.message)}")
    if verdict.not_judged:
        yield Line(f"    not judged in full: {'; '.join(verdict.not_judged)}")


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
