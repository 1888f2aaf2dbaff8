"""Earlier runs: reading and keeping them, and what they say about each case."""

import itertools
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.errors import HarnessError
from harness.results.merged import Entry, Merged, grouped, load_shards
from harness.results.record import FILE_NAME
from harness.results.verdict import STATES

MOST_RUNS = 30  # that are read from a history folder, and kept in it

_SAVED_NAME = "saved-%Y%m%dT%H%M%SZ"
_SAVED = re.compile(r"saved-\d{8}T\d{6}Z")


def load_history(folder: Path, now: Merged) -> tuple[list[Merged], list[str]]:
    """Return the newest runs before `now`, one for each folder in `folder`, and a notice for each bad one."""
    if (folder / FILE_NAME).exists() or folder.is_file():
        raise HarnessError(f"--history takes a folder of runs, and {folder} is not. For one, use --previous.")
    found, notices = [], []
    for child in sorted(folder.glob("*/")):
        try:
            shards = load_shards(child) if child.is_dir() else []
        except HarnessError as error:  # it must not cost this run its report
            notices.append(f"An earlier run was left out of the history: {error}")
            continue
        if shards:
            found.append(Merged(shards))
    # A copy of a run, or a night of which only some shards ran again, must count once.
    seen = _identities(now)
    earlier = []
    for merged in sorted(found, key=_last_start, reverse=True):
        if merged.started < now.started and seen.isdisjoint(_identities(merged)):
            seen |= _identities(merged)
            earlier.append(merged)
    return earlier[:MOST_RUNS], notices


def _identities(merged: Merged) -> set[tuple[str, float]]:
    return {(run.host, run.started) for run in merged.runs}


def _last_start(merged: Merged) -> float:
    return max(run.started for run in merged.runs)


def save_history(folder: Path, now: Merged) -> None:
    """Add the run's records to the folder, and remove the oldest of those that were added in this way."""
    saved = folder / time.strftime(_SAVED_NAME, time.gmtime(now.started))
    shutil.rmtree(saved, ignore_errors=True)
    for number, shard in enumerate(now.shards):
        cases = [case.model_copy(update={"evidence": []}) for case in shard.run.cases]  # most of its size
        shard.run.model_copy(update={"cases": cases}).save(saved / f"{number}-{shard.name}")
    ours = sorted(child for child in folder.iterdir() if _SAVED.fullmatch(child.name))
    for old in ours[:-MOST_RUNS]:
        shutil.rmtree(old)


@dataclass(frozen=True)
class CaseHistory:
    """One case on one chip in every run, the oldest first. None stands for a run that did not have it."""

    earlier: list[Entry | None]
    now: Entry

    @property
    def entries(self) -> list[Entry | None]:
        return [*self.earlier, self.now]

    @property
    def previous(self) -> Entry | None:
        """Return the case in the last run before this one that reached it."""
        for entry in reversed(self.earlier):
            if entry and (entry.case.checks or entry.red):
                return entry
        return None

    @property
    def last_pass(self) -> Entry | None:
        for entry in reversed(self.earlier):
            if entry and entry.state == "passed":
                return entry
        return None

    @property
    def newly_red(self) -> bool:
        """Return whether it is red now and was not before. An added case that fails is."""
        return bool(self.earlier) and self.now.red and not (self.previous and self.previous.red)

    @cached_property
    def judged(self) -> list[Entry]:
        """Return the runs in which it passed or was red. A lost runner says nothing about a case."""
        judged = []
        for entry in filter(None, self.entries):
            cause = entry.case.cause
            if entry.state == "passed" or (entry.red and not (cause and cause.kind == "infrastructure")):
                judged.append(entry)
        return judged

    @property
    def red_runs(self) -> int:
        return sum(entry.red for entry in self.judged)

    @cached_property
    def flaky(self) -> bool:
        """Return whether it was red twice with a pass between, or once between passes of the same code."""
        spells = [list(spell) for _, spell in itertools.groupby(self.judged, lambda entry: entry.red)]
        if sum(spell[0].red for spell in spells) > 1:
            return True
        for before, spell, after in zip(spells, spells[1:], spells[2:], strict=False):
            code = {entry.run.versions.get("fingerprint") for entry in (before[-1], *spell, after[0])}
            if spell[0].red and len(code) == 1 and None not in code:
                return True
        return False

    def changed_since_last_pass(self) -> list[str]:
        """Return the versions that differ between its last pass and the first red run after that."""
        if not self.last_pass:
            return []
        after = self.judged[self.judged.index(self.last_pass) + 1 :]
        first_red = next(iter(after), self.now)
        return changed_versions(self.last_pass.run.versions, first_red.run.versions)


def changed_versions(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [f"{name} {before[name]} → {new}" for name, new in after.items() if before.get(name, new) != new]


class History:
    """A run, with the runs before it."""

    def __init__(self, earlier: Sequence[Merged], now: Merged) -> None:
        once = {frozenset(_identities(merged)): merged for merged in earlier}  # one may be named twice
        self.now = now
        self.earlier: list[Merged] = []  # those on a chip and release that this run can be compared with
        self.counterparts: dict[str, str] = {}  # of this run's targets, in the last of those
        self.cases = {entry: CaseHistory([], entry) for entry in now.entries}
        seen: set[str] = set()
        for before in sorted(once.values(), key=lambda merged: merged.started):
            seen.update(before.targets)
            counterparts = _counterparts(now, before, seen)
            if not counterparts:
                continue
            self.earlier.append(before)
            self.counterparts = counterparts
            known = _by_case(before)
            for entry, history in self.cases.items():
                history.earlier.append(known.get((counterparts.get(entry.target, ""), entry.case.id)))
        self.runs = [*self.earlier, now]

    def flaky(self) -> list[CaseHistory]:
        """Return the flaky cases, those that were red most often first."""
        flaky = [history for history in self.cases.values() if history.flaky]
        return sorted(flaky, key=lambda history: -history.red_runs)


def _counterparts(now: Merged, before: Merged, seen: set[str]) -> dict[str, str]:
    """Return the same chip and release for each target. Until it is `seen`, the release that it replaced."""
    found = {}
    for target in now.targets:
        if target in before.targets:
            found[target] = target
        elif target not in seen:
            for other in before.targets:
                if other.split()[0] == target.split()[0] and other not in now.targets:
                    found.setdefault(target, other)
    return found


def _by_case(merged: Merged) -> dict[tuple[str, str], Entry]:
    same = grouped(merged.entries, lambda entry: (entry.target, entry.case.id))
    return {key: min(entries, key=lambda entry: STATES.index(entry.state)) for key, entries in same.items()}
