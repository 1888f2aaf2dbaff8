"""Hands each phase of a check to `results.attempt`, and makes pytest's report say the same."""

import json
import os
from collections.abc import Callable, Generator
from dataclasses import replace

import pytest

from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.plugin.collection import Check
from harness.plugin.fixtures import MEASURED, NOT_JUDGED, SCORES, slot_for
from harness.plugin.slot import Slot
from harness.plugin.state import case_of, check_name
from harness.results.attempt import (
    Attempt,
    NotJudged,
    Problem,
    as_json_value,
    message_of,
    problems_in,
    waiver_of,
)
from harness.results.record import CaseFacts
from harness.results.recorder import Update
from harness.secrets import hide, secret_pattern
from harness.services.errors import ServerFault
from harness.terminal import printable

# The report's attribute. xdist carries only plain values to the controller, so it holds JSON.
_PAYLOAD = "npu_matrix"
_ATTEMPT = pytest.StashKey[Attempt]()

Clean = Callable[[str], str]


def take_update(report: pytest.TestReport) -> Update | None:
    """Remove and return the report's update, since pytest keeps every report to the end of the run."""
    payload = vars(report).pop(_PAYLOAD, None)
    if payload is None:
        return None
    return Update.model_validate(json.loads(payload))


def cleaner(case: Case | None) -> Clean:
    """Return a function that makes text safe to store and to print."""
    settings: list[object] = [dict(os.environ)]
    if case:
        settings += [case.env, case.serve, case.additional_config]
    pattern = secret_pattern({"settings": settings})
    return lambda text: printable(hide(pattern, text))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    try:
        yield
    finally:
        if _ATTEMPT in item.stash:
            item.stash[_ATTEMPT].called = True  # so any earlier report of the call was a subtest's


@pytest.hookimpl(wrapper=True)  # outside pytest's own, which applies xfail
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if not (case := case_of(item)):
        return report
    slot = slot_for(item.config, case)
    slot.note_evidence()
    clean = cleaner(case)
    if call.when == "setup":
        item.stash[_ATTEMPT] = Attempt(check_name(item))
    attempt = item.stash[_ATTEMPT]
    error = call.excinfo.value if call.excinfo else None

    problems = _problems(attempt.name, error, report, slot)
    attempt.problems += problems
    if isinstance(error, ServerFault):
        slot.give_up(error, waiver_of(problems))
    if report.skipped and not problems:
        _note_skip(item, report, str(error or ""), clean)
    if call.when == "call" and attempt.called:
        attempt.seconds = report.duration
        problems = attempt.problems  # with those of its subtests
    if problems:
        _show(problems, report, "" if isinstance(error, NotJudged) else _pointers(slot), clean)
    report.sections = [(title, clean(text)) for title, text in report.sections]

    if call.when == "teardown" and attempt.problems and Check.of(item).may_damage:
        slot.stop_server()
    update = _update(item, slot, clean)
    setattr(report, _PAYLOAD, json.dumps(update.model_dump(exclude_defaults=True)))
    return report


def _problems(
    check: str, error: BaseException | None, report: pytest.TestReport, slot: Slot
) -> list[Problem]:
    xfailed = report.skipped and hasattr(report, "wasxfail")
    if not (report.failed or xfailed):
        return []
    if error is None:  # as for a strict xfail that passed
        problems = [Problem("failed", report.longreprtext)]
    elif isinstance(error, NotJudged):
        return [Problem("error", str(error), slot.crash_waiver)]
    else:
        if isinstance(error, pytest.fail.Exception):
            error = AssertionError(str(error))
        text = str(error)
        if not (text and isinstance(error, HarnessError | AssertionError)):
            text = f"{type(error).__name__}: {error}\n\n{report.longreprtext}"
        problems = problems_in(error, text, lambda finding: _waiver(slot, check, finding))
    # An xfail is a waiver written in code. It cannot excuse a case that the harness could not judge.
    if xfailed and not (isinstance(error, HarnessError) and problems[0].outcome == "error"):
        reason = f"marked xfail: {report.wasxfail or 'no reason given'}"
        return [replace(problem, waiver=reason) for problem in problems]
    return problems


def _waiver(slot: Slot, check: str, finding: str) -> str | None:
    waiver = slot.run.waivers.find(slot.case, check, finding)
    return str(waiver) if waiver else None


def _note_skip(item: pytest.Item, report: pytest.TestReport, reason: str, clean: Clean) -> None:
    attempt = item.stash[_ATTEMPT]
    if report.when == "setup" or (report.when == "call" and attempt.called):
        attempt.skip_reason = reason
    else:
        item.stash.setdefault(NOT_JUDGED, []).append(f"a part of {attempt.name} skipped")
    if isinstance(report.longrepr, tuple):
        file, line, text = report.longrepr
        report.longrepr = file, line, clean(text)


def _show(problems: list[Problem], report: pytest.TestReport, pointers: str, clean: Clean) -> None:
    report.longrepr = clean(message_of(problems) + pointers)
    if waiver := waiver_of(problems):
        report.outcome = "skipped"  # with `wasxfail`, pytest counts it as xfailed
        report.wasxfail = clean(waiver)
    else:
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)


def _pointers(slot: Slot) -> str:
    log = f"\nLog: {slot.run.folder / slot.facts.log}" if slot.facts.log else ""
    return f"\n{log}\nReproduce: {slot.run.reproduce(slot.case)}"


def _update(item: pytest.Item, slot: Slot, clean: Clean) -> Update:
    """Return what is known so far. Only free text is cleaned: a secret must not alter a name or a path."""
    facts = slot.facts.model_dump()
    for name in ("evidence", "cause", "retried_after"):
        facts[name] = as_json_value(facts[name], clean)
    check = item.stash[_ATTEMPT].result()
    if check:
        check.message = clean(check.message)
        check.waiver = check.waiver and clean(check.waiver)
        check.measured = as_json_value(item.stash.get(MEASURED, {}), clean)
        check.not_judged = [clean(str(phrase)) for phrase in item.stash.get(NOT_JUDGED, [])]
        check.scores = item.stash.get(SCORES, [])
    return Update(check=check, case=CaseFacts.model_validate(facts))
