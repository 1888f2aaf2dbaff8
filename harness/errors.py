"""Errors that users read: each is shown as its message alone, with no traceback."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class HarnessError(Exception):
    """Something could not be done or judged. A check that finds the engine wrong asserts instead."""


class Findings(AssertionError):
    """A check found several separate faults. A waiver covers one of them, never the rest."""

    def __init__(self, findings: Sequence[str]) -> None:
        super().__init__("\n".join(findings))
        self.findings = list(findings)


def require(condition: object, message: str) -> None:
    """Fail the check unless the condition holds. Unlike `assert`, it shows the message alone."""
    if not condition:
        raise AssertionError(message)


class Place(NamedTuple):
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Finding:
    """One mistake that lint found in a file, such as a setting that does nothing."""

    place: Place
    key: str
    message: str


class InputError(HarnessError):
    """A file that the user wrote is wrong."""

    def __init__(self, place: Place, cause: str, key: str = "") -> None:
        super().__init__(f"{place}: {cause}")
        self.place = place
        self.cause = cause
        self.key = key


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or else lists them."""
    words = sorted(known)
    if nearest := difflib.get_close_matches(word.lower(), words, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(words[:20]) or '(none)'}{', ...' if words[20:] else '.'}"
