"""Failures, grouped by cause."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from harness.diagnose.triage import Cause
from harness.results.merged import Entry, Merged, grouped

_PARTICULARS = re.compile(r"(?i)\bon DP rank \d+|(?<!\S)[^\s\d]*\d\S*")
_NOT_FOR_NARROW = re.compile(r" --(record|url)\b")


@dataclass(frozen=True)
class FailureGroup:
    """Cases with one cause. The first is the cheapest to reproduce."""

    entries: list[Entry]
    shared: list[str]  # axis values that they all have, and some other case lacks

    @property
    def first(self) -> Entry:
        return self.entries[0]

    @property
    def cause(self) -> Cause | None:
        return self.first.case.cause

    @property
    def title(self) -> str:
        return self.cause.title if self.cause else _first_line(self.first)

    @property
    def narrow(self) -> str:
        """Return the command that finds which axis values the failure needs, or "" if it cannot."""
        case = self.first.case
        _, found, options = case.reproduce.partition(shlex.join(["--case", case.id]))
        if self.first.state != "failed" or not found or _NOT_FOR_NARROW.search(options):
            return ""
        return shlex.join(["npu-matrix", "narrow", case.id]) + options


def failures(merged: Merged) -> list[FailureGroup]:
    """Red before waived, then the widest first."""
    bad = (entry for entry in merged.entries if entry.red or entry.state == "waived")
    groups = [
        sorted(entries, key=lambda entry: len(entry.case.cards)) for entries in grouped(bad, _cause).values()
    ]
    groups.sort(key=lambda entries: (not entries[0].red, -len(entries)))
    common = _shared(merged.entries)
    return [
        FailureGroup(entries, [trait for trait in _shared(entries) if trait not in common])
        for entries in groups
    ]


def _cause(entry: Entry) -> tuple[str | None, ...]:
    if entry.case.cause:
        return entry.case.waiver, entry.case.cause.kind, entry.case.cause.title
    # The same check failing in the same words, whatever the ranks, figures and names in them.
    words = _PARTICULARS.sub("", _first_line(entry).replace(entry.case.id, "0")).split()
    return entry.case.waiver, entry.state, *(check.name for check in entry.bad_checks[:1]), *words


def _first_line(entry: Entry) -> str:
    for check in entry.bad_checks:
        return f"{check.name}: {check.message.strip().partition(chr(10))[0]}"
    return "The case did not finish"


def _shared(entries: Sequence[Entry]) -> list[str]:
    traits = [_traits(entry) for entry in entries]
    return [trait for first in traits[:1] for trait in first if all(trait in other for other in traits)]


def _traits(entry: Entry) -> list[str]:
    """A layout counts by its parts, since tp2_ep and dp2_ep share EP."""
    axes = dict(entry.case.axes)
    parts = str(axes.pop("parallel", "")).upper().split("_")
    return [*filter(None, parts), *(f"{axis} {label}" for axis, label in axes.items()), entry.target]
