"""Several runs as one list of cases, and the verdict on them all."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from harness.errors import HarnessError
from harness.results.record import FILE_NAME, CaseResult, CheckResult, Run, load_run
from harness.results.verdict import CaseVerdict, State, bad_checks, case_verdict, run_verdict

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


@dataclass(frozen=True, eq=False)
class Entry:
    """One case of one run."""

    anchor: str
    case: CaseResult
    run: Run
    run_name: str

    @property
    def target(self) -> str:
        return target_of(self.run)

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
    def bad_checks(self) -> list[CheckResult]:
        return bad_checks(self.case)


class Merged:
    def __init__(self, runs: Sequence[tuple[str, Run]]) -> None:
        if not runs:
            raise HarnessError(
                f"found no {FILE_NAME}. Name a folder that a run wrote, or one that holds such."
            )
        self.runs = runs
        cases = [(name, run, case) for name, run in runs for case in run.cases]
        cases.sort(key=lambda found: (found[2].id, target_of(found[1]), found[1].started))
        self.entries = [Entry(f"c{i}", case, run, name) for i, (name, run, case) in enumerate(cases)]
        self.targets = grouped((run for _, run in runs), target_of)
        self.verdict = run_verdict(*(run for _, run in runs))

    def versions(self, target: str) -> dict[str, str]:
        return {name: text for run in self.targets.get(target, []) for name, text in run.versions.items()}

    def notices(self) -> list[str]:
        """What a reader should know even if all is green."""
        notices = [f"{name} was cut short, so it may lack cases." for name, run in self.runs if not run.ended]
        notices += [notice for _, run in self.runs for notice in run.notices]
        for entry in self.entries:
            if cause := entry.case.retried_after:
                notices.append(f"{entry.case.id} was launched twice on {entry.target}. First: {cause.title}.")
        return list(dict.fromkeys(notices))
