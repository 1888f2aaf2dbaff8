"""What changed since an earlier run."""

from dataclasses import dataclass, field

from harness.results.merged import Entry, Merged, grouped
from harness.results.verdict import STATES


@dataclass
class Changes:
    broken: list[Entry] = field(default_factory=list)  # red now, and not before
    fixed: list[Entry] = field(default_factory=list)
    added: list[Entry] = field(default_factory=list)
    gone: list[Entry] = field(default_factory=list)  # of the earlier run
    versions: list[str] = field(default_factory=list)


def changes(before: Merged, now: Merged) -> Changes:
    found = Changes()
    old = _by_case(before)
    counterpart = {target: _counterpart(target, before, now) for target in now.targets}
    for (target, case_id), entry in _by_case(now).items():
        earlier = old.pop((counterpart[target], case_id), None)
        if earlier is None:
            found.added.append(entry)
        elif entry.red and not earlier.red:
            found.broken.append(entry)
        elif _is_fixed(entry, earlier):
            found.fixed.append(entry)
    tiers = {run.tier for _, run in now.runs}  # a pull request is compared with a nightly, which runs more
    found.gone = [entry for entry in old.values() if entry.run.tier in tiers]
    for target, earlier_target in counterpart.items():
        were = before.versions(earlier_target)
        found.versions += [
            f"{target}: {name} {were[name]} → {version}"
            for name, version in now.versions(target).items()
            if were.get(name, version) != version
        ]
    return found


def _is_fixed(entry: Entry, earlier: Entry) -> bool:
    """Return whether a case that went wrong now passes, with the very checks that went wrong."""
    if entry.state != "passed" or earlier.state in ("passed", "skipped"):
        return False
    unjudged = {check.name for check in entry.case.checks if check.outcome == "skipped"}
    unjudged.update(entry.case.not_run)
    return not any(check.name in unjudged for check in earlier.bad_checks)


def _counterpart(target: str, before: Merged, now: Merged) -> str:
    """The same chip and release; after an upgrade, the release that the chip no longer runs."""
    if target in before.targets:
        return target
    chip = target.split()[0]
    dropped = (other for other in before.targets if other.split()[0] == chip and other not in now.targets)
    return next(dropped, target)


def _by_case(merged: Merged) -> dict[tuple[str, str], Entry]:
    same = grouped(merged.entries, lambda entry: (entry.target, entry.case.id))
    return {key: min(entries, key=lambda entry: STATES.index(entry.state)) for key, entries in same.items()}
