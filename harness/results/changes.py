"""What changed since each case last ran."""

from dataclasses import dataclass, field

from harness.results.history import History, changed_versions
from harness.results.merged import Entry


@dataclass
class Changes:
    broken: list[Entry] = field(default_factory=list)  # red now, and not before
    fixed: list[Entry] = field(default_factory=list)
    other: dict[Entry, str] = field(default_factory=dict)  # any other change of outcome, in words
    added: list[Entry] = field(default_factory=list)
    gone: list[Entry] = field(default_factory=list)  # of the previous run
    versions: list[str] = field(default_factory=list)


def changes(history: History) -> Changes:
    """Return the changes. The history must have an earlier run."""
    found = Changes()
    for entry, case in history.cases.items():
        earlier = case.previous
        if case.newly_red:
            found.broken.append(entry)
        elif earlier is None:
            found.added.append(entry)
        elif _is_fixed(entry, earlier):
            found.fixed.append(entry)
        elif _outcome(entry) != _outcome(earlier):
            found.other[entry] = f"{_outcome(earlier)} → {_outcome(entry)}"

    before, now = history.earlier[-1], history.now
    still_run = set()
    for target, counterpart in history.counterparts.items():
        still_run |= {(counterpart, entry.case.id) for entry in now.entries if entry.target == target}
        for change in changed_versions(before.versions(counterpart), now.versions(target)):
            found.versions.append(f"{target}: {change}")
    for entry in before.entries:
        # A pull request is compared with a nightly, which runs more.
        if entry.run.tier in now.tiers and (entry.target, entry.case.id) not in still_run:
            found.gone.append(entry)
    return found


def _outcome(entry: Entry) -> str:
    if entry.state == "passed" and not entry.verdict.whole:
        return "passed in part"
    if entry.red and entry.case.cause:
        return f"{entry.state} ({entry.case.cause.title})"
    if entry.red and entry.bad_checks:
        return f"{entry.state} in {entry.bad_checks[0].name}"
    return entry.state


def _is_fixed(entry: Entry, earlier: Entry) -> bool:
    """Return whether a case that went wrong now passes, with the very checks that went wrong."""
    if entry.state != "passed" or earlier.state in ("passed", "skipped"):
        return False
    unjudged = {check.name for check in entry.case.checks if check.outcome == "skipped"}
    unjudged.update(entry.case.not_run, entry.case.left_out)
    return not any(check.name in unjudged for check in earlier.bad_checks)
