"""Turns what one check raised into its result: one problem for each finding, waived or not."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from harness.errors import Findings, HarnessError
from harness.results.record import CheckResult
from harness.services.errors import ServerFault

_DEEPEST = 20  # a value in `measured` may hold itself


class NotJudged(HarnessError):
    """Raised for each check after the one that showed the case's server to be unusable."""


@dataclass(frozen=True)
class Problem:
    """One thing that went wrong in a check."""

    outcome: Literal["failed", "error"]
    text: str
    waiver: str | None = None


def problems_in(error: BaseException, text: str, find_waiver: Callable[[str], str | None]) -> list[Problem]:
    """Return a problem for each finding of the error. Only a fault of the engine can be waived."""
    if isinstance(error, Findings) and error.findings:
        return [Problem("failed", finding, find_waiver(finding)) for finding in error.findings]
    if isinstance(error, ServerFault) and error.cause and error.cause.kind == "product":
        return [Problem("failed", text, find_waiver(f"{text}\n{error.cause.text}"))]
    if isinstance(error, AssertionError):
        return [Problem("failed", text, find_waiver(text))]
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

    def result(self) -> CheckResult | None:
        """Return the result so far, or None while there is none."""
        result = CheckResult(name=self.name, outcome="passed", seconds=self.seconds)
        if self.problems:
            deciding = [problem for problem in self.problems if not problem.waiver] or self.problems
            result.outcome = "error"
            if any(problem.outcome == "failed" for problem in deciding):
                result.outcome = "failed"
            result.message = message_of(self.problems)
            result.waiver = waiver_of(self.problems)
        elif self.skip_reason is not None:
            result.outcome = "skipped"
            result.message = self.skip_reason
        elif not self.called:
            return None
        return result


def as_json_value(value: object, clean: Callable[[str], str], depth: int = 0) -> Any:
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
