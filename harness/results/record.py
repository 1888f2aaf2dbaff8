"""The contents of results.json."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from harness.accuracy.score import Score
from harness.diagnose.triage import Cause
from harness.errors import HarnessError
from harness.files import write_atomically
from harness.speed.measurement import Measurement

FORMAT = 1
FILE_NAME = "results.json"

CASE_FILE_NAME = "result.json"
NOT_RUN = "not run, since earlier: "  # begins the message of each check after the one that lost the server

Outcome = Literal["passed", "failed", "error", "skipped"]


class CheckResult(BaseModel):
    name: str
    outcome: Outcome
    seconds: float = 0.0
    message: str = ""
    measured: dict[str, Any] = {}
    scores: list[Score] = []
    speed: list[Measurement] = []
    not_judged: list[str] = []  # in a few words each
    waiver: str | None = None  # set only if every one of its findings is known
    reruns: int = 0  # earlier attempts that went wrong, under pytest-rerunfailures


class CaseFacts(BaseModel):
    """What the process that runs a case learns about it, besides the results of its checks."""

    cards: list[int] = []
    started: float | None = None  # Unix seconds, while it held its cards
    ended: float | None = None
    phases: dict[str, float] = {}  # seconds
    evidence: list[dict[str, Any]] = []
    log: str | None = None  # relative to the run's folder
    cause: Cause | None = None
    retried_after: Cause | None = None

    @property
    def seconds(self) -> float:
        """Return how long the case held its cards."""
        if self.started and self.ended:
            return self.ended - self.started
        return 0.0

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the seconds that this block takes to a phase."""
        start = time.monotonic()
        try:
            yield
        finally:
            self.phases[phase] = round(self.phases.get(phase, 0.0) + time.monotonic() - start, 2)


class CaseResult(CaseFacts):
    id: str
    outcome: Outcome
    axes: dict[str, str | int]
    matrix: str = ""
    expect: str = "pass"
    reproduce: str = ""
    checks: list[CheckResult] = []
    not_run: list[str] = []  # the case's checks that were deselected, or that the run never reached
    left_out: dict[str, str] = {}  # checks that need what its endpoint cannot do, each with the reason
    unproven: list[str] = []  # as "axis=value": those of its values that no evidence confirms
    waiver: str | None = None  # why its failure is known


class LeftOut(BaseModel):
    reason: str
    count: int
    axes: dict[str, list[str | int]] = {}  # the values among the combinations that it left out


class DeclaredAxes(BaseModel):
    """All that a matrix declares, so that a report can say what was not exercised."""

    matrix: str
    axes: dict[str, list[str | int]]
    impossible: list[tuple[str, str | int, str, str | int, str]] = []  # axis, label, axis, label, reason


class StoredVerdict(BaseModel):
    """A copy of the verdict, for other programs that read the record."""

    green: bool
    whole: bool  # green, with nothing left unjudged
    line: str


class Run(BaseModel):
    format: int = FORMAT
    verdict: StoredVerdict | None = None  # None until the run has ended
    backend: str
    release: str | None = None
    soc: str | None = None
    versions: dict[str, str] = {}
    tier: str = "pr"
    recording: bool = False
    host: str = ""
    cards: int | None = None  # how many of the host's cards the run could use
    started: float
    ended: float | None = None  # None if the run was cut short
    cases: list[CaseResult] = []
    left_out: list[LeftOut] = []
    spaces: list[DeclaredAxes] = []
    notices: list[str] = []  # what needs attention though nothing failed
    errors: list[str] = []  # what made the run red outside any case
    not_judged: list[str] = []  # what the run left out, besides what its cases say

    def save(self, folder: Path) -> None:
        write_atomically(folder / FILE_NAME, self.model_dump_json(indent=1))


def load_run(path: Path) -> Run:
    """From a run's folder, or the results.json in it."""
    file = path / FILE_NAME if path.is_dir() else path
    try:
        run = Run.model_validate_json(file.read_bytes())
    except OSError as error:
        raise HarnessError(
            f"{file}: {error.strerror}. Name a folder that a run wrote. A run that was refused leaves none."
        ) from None
    except ValidationError as invalid:
        first = invalid.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise HarnessError(f"{file} is not the record of a run: {where} {first['msg']}.") from None
    if run.format > FORMAT:
        raise HarnessError(f"{file} has format {run.format}; this release reads up to {FORMAT}. Upgrade it.")
    if run.ended is None:
        run.cases = [_latest(case, file.parent) for case in run.cases]
    return run


def case_folder(run_folder: Path, case_id: str) -> Path:
    return run_folder / "cases" / case_id


def _latest(case: CaseResult, run_folder: Path) -> CaseResult:
    """A large run rewrites results.json only now and then, but a case's own file after every check."""
    own = case_folder(run_folder, case.id) / CASE_FILE_NAME
    try:
        return CaseResult.model_validate_json(own.read_bytes())
    except (OSError, ValidationError):  # a power cut can leave it empty
        return case
