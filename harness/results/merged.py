"""Several runs as one list of cases, and the verdict on them all."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from harness.errors import HarnessError, counted
from harness.results.record import FILE_NAME, NOT_RUN, CaseResult, CheckResult, Run, load_run
from harness.results.verdict import CaseVerdict, RunVerdict, State, bad_checks, case_verdict, run_verdict

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def target_of(run: Run) -> str:
    """The chip and release. A case is compared only with itself on the same."""
    return " ".join(filter(None, (run.soc or run.backend, run.release)))


def load_runs(folder: Path) -> dict[Path, Run]:
    """The run in this folder, or else those in the folders below it. Keyed by their folders."""
    if not folder.is_dir() or (folder / FILE_NAME).exists():
        return {folder if folder.is_dir() else folder.parent: load_run(folder)}
    return {file.parent: load_run(file) for file in sorted(folder.rglob(FILE_NAME))}


class RunFolder(NamedTuple):
    """One shard of a merged run: its record, and where that was found."""

    name: str
    run: Run
    folder: Path | None = None  # None if it never reported


def load_shards(*paths: Path) -> list[RunFolder]:
    """Return each run in these folders once, however often it was named, under its folder's name."""
    runs = {}
    for path in paths:
        for folder, run in load_runs(path).items():
            runs[folder.resolve()] = run
    return [RunFolder(folder.name, run, folder) for folder, run in runs.items()]


@dataclass(frozen=True, eq=False)
class Entry:
    """One case of one run."""

    anchor: str
    case: CaseResult
    shard: RunFolder

    @property
    def run(self) -> Run:
        return self.shard.run

    @property
    def target(self) -> str:
        return target_of(self.run)

    @property
    def model(self) -> str:
        return str(self.case.axes.get("model", self.case.id))

    @property
    def seconds(self) -> float:
        return self.case.seconds

    @cached_property
    def verdict(self) -> CaseVerdict:
        return case_verdict(self.case)

    @property
    def state(self) -> State:
        return self.verdict.state

    @property
    def red(self) -> bool:
        return self.verdict.red

    @property
    def unreached(self) -> list[CheckResult]:
        """Return the checks that did not run, since an earlier one lost the server."""
        return [check for check in self.case.checks if check.message.startswith(NOT_RUN)]

    @cached_property
    def bad_checks(self) -> list[CheckResult]:
        """Return the checks that ran and went wrong, the worst first."""
        bad = bad_checks(self.case)
        return [check for check in bad if check not in self.unreached] or bad

    @property
    def crashed_in(self) -> CheckResult | None:
        """Return the check that was running when the server was lost."""
        for check in self.bad_checks:
            if self.case.cause and self.case.cause.title in check.message:
                return check
        return None


class Merged:
    """The shards of one run, such as a night."""

    def __init__(self, shards: Sequence[RunFolder]) -> None:
        if not shards:
            raise HarnessError(
                f"found no {FILE_NAME}. Name a folder that a run wrote, or one that holds such."
            )
        self.shards = shards
        self.runs = [shard.run for shard in shards]
        self.started = min(run.started for run in self.runs)
        self.tiers = sorted({run.tier for run in self.runs})
        cases = [(case, shard) for shard in shards for case in shard.run.cases]
        cases.sort(key=lambda found: (found[0].id, target_of(found[1].run), found[1].run.started))
        self.entries = [Entry(f"c{number}", case, shard) for number, (case, shard) in enumerate(cases)]
        self.targets = grouped(self.runs, target_of)

    @cached_property
    def verdict(self) -> RunVerdict:
        return run_verdict(*self.runs)

    def versions(self, target: str) -> dict[str, str]:
        return {name: text for run in self.targets.get(target, []) for name, text in run.versions.items()}

    def interruptions(self) -> list[str]:
        """Return a sentence for each shard that ended before its last case, unless the headline says it."""
        if len(self.shards) == 1 and self.verdict.headline.startswith("Cut short"):
            return []
        sentences = []
        for name, run, _ in self.shards:
            reached = sum(bool(case.checks) for case in run.cases)
            progress = f"after {reached:,} of {counted(len(run.cases), 'case')}"
            if run.ended is None:
                sentences.append(f"{name} was cut short {progress}.")
            elif any(not case.checks and case.outcome == "skipped" for case in run.cases):
                sentences.append(f"{name} stopped {progress}.")
        return sentences

    def notices(self) -> list[str]:
        """What a reader should know even if all is green."""
        notices = [notice for run in self.runs for notice in run.notices]
        for entry in self.entries:
            if cause := entry.case.retried_after:
                notices.append(f"{entry.case.id} was launched twice on {entry.target}. First: {cause.title}.")
        return list(dict.fromkeys(notices))
