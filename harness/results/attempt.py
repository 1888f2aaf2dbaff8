"""Turns what one check raised into its result: one problem for each finding, waived or not."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from harness.accuracy.score import Score
from harness.errors import Findings, HarnessError
from harness.matrix.case import Case
from harness.results.record import NOT_RUN, CheckResult
from harness.secrets import hide, secret_pattern
from harness.services.errors import ServerFault
from harness.speed.measurement import Measurement
from harness.terminal import printable

_DEEPEST = 20  # a value in `measured` may hold itself


Clean = Callable[[str], str]


def secrets_of(*cases: Case) -> str:
    """Return a pattern for the secrets of these cases and of the host."""
    settings: list[object] = [dict(os.environ)]
    for case in cases:
        for each in (case, *case.roles.values()):
            settings += [each.env, each.serve, each.additional_config, each.proxy]
    return secret_pattern({"settings": settings})


def cleaner(*cases: Case) -> Clean:
    """Return a function that makes text about these cases safe to store and print."""
    pattern = secrets_of(*cases)
    return lambda text: printable(hide(pattern, text))


class NotJudged(HarnessError):
    """Raised for each check after the one that showed the case's server to be unusable."""

    check = ""  # the one that showed it
    waiver: str | None = None  # of that check's fault

    @classmethod
    def after(cls, error: BaseException, check: str) -> "NotJudged":
        first_line = str(error).partition("\n")[0]
        not_judged = cls(f"{NOT_RUN}{first_line}")
        not_judged.check = check
        return not_judged


@dataclass(frozen=True)
class Problem:
    """One thing that went wrong in a check."""

    outcome: Literal["failed", "error"]
    text: str
    waiver: str | None = None


@dataclass(frozen=True)
class Failed:
    """A phase of a check that pytest failed, or would have failed but for an xfail."""

    error: BaseException | None  # None for a strict xfail that passed
    traceback: str
    xfail: str | None = None  # the marker's reason

    def problems(self, find_waiver: Callable[[str], object]) -> list[Problem]:
        """Return its problems, each with the waiver that covers it."""
        error = self.error
        if isinstance(error, NotJudged):
            return [Problem("error", str(error), error.waiver)]
        problems = [Problem("failed", self.traceback)]
        if error is not None:
            text = str(error)
            if not (text and isinstance(error, HarnessError | AssertionError)):
                text = f"{type(error).__name__}: {error}\n\n{self.traceback}"
            problems = _problems_in(error, text, find_waiver)
        # An xfail is a waiver written in code, for one check. It excuses no crash, which ends all the
        # others, and no case that the harness could not judge.
        unjudged = isinstance(error, HarnessError) and problems[0].outcome == "error"
        if self.xfail is None or unjudged or isinstance(error, ServerFault):
            return problems
        reason = f"marked xfail: {self.xfail or 'no reason given'}"
        return [replace(problem, waiver=reason) for problem in problems]


def _problems_in(error: BaseException, text: str, find_waiver: Callable[[str], object]) -> list[Problem]:
    """Return a problem for each finding of the error. Only a fault of the engine can be waived."""

    def failed(shown: str, searched: str) -> Problem:
        waiver = find_waiver(searched)
        return Problem("failed", shown, str(waiver) if waiver else None)

    if isinstance(error, Findings) and error.findings:
        return [failed(finding, finding) for finding in error.findings]
    if isinstance(error, ServerFault) and error.cause and error.cause.kind == "product":
        return [failed(text, f"{text}\n{error.cause.text}")]
    if isinstance(error, AssertionError):
        return [failed(text, str(error))]  # not its traceback, whose source holds other findings' words
    return [Problem("error", text)]


def waiver_of(problems: Sequence[Problem]) -> str | None:
    """Return the waivers of these problems as one text, or None unless each has one."""
    waivers = [problem.waiver for problem in problems if problem.waiver]
    if not problems or len(waivers) < len(problems):
        return None
    return "; ".join(dict.fromkeys(waivers))


def message_of(problems: Sequence[Problem]) -> str:
    """Return the problems as one message, in which a new one comes before any that is known."""
    new = [problem.text for problem in problems if not problem.waiver]
    known = [problem.text for problem in problems if problem.waiver]
    if new:
        known = [f"(waived) {text}" for text in known]
    return "\n".join(new + known)


@dataclass
class Attempt:
    """One run of one check, over its setup, its call with any subtests, and its teardown."""

    name: str
    called: bool = False  # its function has returned or raised
    seconds: float = 0.0
    problems: list[Problem] = field(default_factory=list)
    skip_reason: str | None = None
    measured: dict[str, Any] = field(default_factory=dict)
    not_judged: list[str] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    speed: list[Measurement] = field(default_factory=list)

    def skip(self, reason: str, phase: str) -> None:
        """Note a skip of the check, or of only a subtest or its teardown."""
        if phase == "setup" or (phase == "call" and self.called):
            self.skip_reason = reason
        else:
            self.not_judged.append(f"a part of {self.name} skipped")

    def result(self, clean: Clean) -> CheckResult | None:
        """Return the result so far, or None while there is none."""
        result = CheckResult(name=self.name, outcome="passed", seconds=self.seconds)
        result.measured = as_json_value(self.measured, clean)
        result.not_judged = [clean(str(phrase)) for phrase in self.not_judged]
        result.scores = self.scores
        result.speed = self.speed
        if self.problems:
            deciding = [problem for problem in self.problems if not problem.waiver] or self.problems
            result.outcome = "error"
            if any(problem.outcome == "failed" for problem in deciding):
                result.outcome = "failed"
            result.message = clean(message_of(self.problems))
            if waiver := waiver_of(self.problems):
                result.waiver = clean(waiver)
        elif self.skip_reason is not None:
            result.outcome = "skipped"
            result.message = clean(self.skip_reason)
        elif not self.called:
            return None
        return result


def as_json_value(value: object, clean: Clean, depth: int = 0) -> Any:
    """Return a copy that JSON can hold, with `clean` applied to each string. Other types become text."""
    if value is None or isinstance(value, bool | int | float):
        return value
    if depth > _DEEPEST:
        return "..."
    if isinstance(value, Mapping):
        return {clean(str(key)): as_json_value(item, clean, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [as_json_value(item, clean, depth + 1) for item in value]
    return clean(str(value))
