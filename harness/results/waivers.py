"""Known failures, as fixtures/waivers.yaml lists them."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from typing import Annotated

from pydantic import BeforeValidator, Field, StringConstraints

from harness.documents import Lowered, OneOrMany, Schema, Word, fold, read_document
from harness.engines.engine import Engine
from harness.errors import Finding, HarnessError, Place, suggestion
from harness.files import SHIPPED
from harness.folders import own_folders
from harness.matrix.case import Case, Matrix
from harness.matrix.loading import load_matrices
from harness.matrix.settings import Releases, Soc, in_range
from harness.results.record import CaseResult

_PACKAGED = SHIPPED / "fixtures" / "waivers.yaml"

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _read_day(written: object) -> date:
    try:
        return date.fromisoformat(str(written))
    except ValueError:
        raise ValueError(f"write the day as year-month-day, such as 2027-04-01, not '{written}'.") from None


class Waiver(Schema):
    axes: dict[Word, OneOrMany[Word]] = Field(min_length=1)
    releases: Releases | None = None
    socs: OneOrMany[Annotated[Soc, Lowered]] = Field([])
    check: Word = Field(description="The check that fails, such as test_waking.")
    shows: _Text = Field(description="Words in one finding of that check, or in the log line of its cause.")
    reason: _Text
    link: _Text
    expires: Annotated[date, BeforeValidator(_read_day)] = Field(
        description="The last day on which it holds."
    )

    def __str__(self) -> str:
        return f"{self.reason} ({self.link}, until {self.expires})"

    @property
    def expired(self) -> bool:
        return date.today() > self.expires

    def covers(self, case: Case, engine: Engine) -> bool:
        if self.releases and not (engine.release and in_range(engine.release, self.releases)):
            return False
        if self.socs and engine.platform.soc not in self.socs:
            return False
        own = {fold(axis): fold(str(label)) for axis, label in case.axes.items()}
        return all(own.get(fold(axis), "") in map(fold, labels) for axis, labels in self.axes.items())

    def is_for(self, check: str) -> bool:
        """Without a parameter, as in `test_length`, it is for `test_length[long]` too."""
        return self.check in (check.lower(), check.lower().partition("[")[0])


class _WaiversFile(Schema):
    waivers: OneOrMany[Waiver] = Field([])


def read_waivers() -> list[tuple[Place, Waiver]]:
    """Return the waivers in this folder's file, or else in the packaged one."""
    own = own_folders().waivers
    document = read_document(own if own.exists() else _PACKAGED)
    return [
        (document.place("waivers", i), waiver)
        for i, waiver in enumerate(document.parse(_WaiversFile).waivers)
    ]


class Waivers:
    """The waivers of one run, matched against its cases and their findings."""

    def __init__(self, listed: Sequence[tuple[Place, Waiver]], engine: Engine) -> None:
        self._listed = listed
        self._engine = engine

    def find(self, case: Case, check: str, finding: str) -> Waiver | None:
        """Return the first waiver in force that covers this one finding."""
        for _, waiver in self._listed:
            if waiver.expired or not waiver.is_for(check):
                continue
            if waiver.covers(case, self._engine) and waiver.shows.lower() in finding.lower():
                return waiver
        return None

    def notices(self, results: Sequence[tuple[Case, CaseResult]]) -> Iterator[str]:
        """Yield a line for each waiver that has expired, or whose check now passes."""
        for place, waiver in self._listed:
            name = f"The waiver at {place.file.name}:{place.line} ({waiver.link})"
            passing = []
            for case, result in results:
                outcomes = {check.outcome for check in result.checks if waiver.is_for(check.name)}
                if outcomes == {"passed"} and waiver.covers(case, self._engine):
                    passing.append(case.id)
            if waiver.expired:
                yield f"{name} expired on {waiver.expires} and no longer holds. Renew or remove it."
            elif passing:
                yield f"{name} is for cases that now pass: {', '.join(passing)}. Narrow or remove it."


def waiver_findings(matrices: Sequence[Matrix], check_names: Iterable[str]) -> list[Finding]:
    """Return the axes, labels and checks in this folder's waivers that match nothing.

    Raises InputError if the file cannot be read. The packaged waivers are for the packaged matrices,
    so they have no findings.
    """
    if not own_folders().waivers.exists():
        return []
    checks = {name.lower().partition("[")[0] for name in check_names}
    findings = []
    for place, waiver in read_waivers():
        check = waiver.check.partition("[")[0]
        if check not in checks:
            message = f"this waiver is for '{check}', and no check has that name. {suggestion(check, checks)}"
            findings.append(Finding(place, "check", message))
        # One file serves all of a project's matrices, and `matrices` may be only some of them.
        if _unmatched_axes(place, waiver, matrices):
            findings += _unmatched_axes(place, waiver, [*matrices, *_default_matrices()])
    return findings


def _default_matrices() -> list[Matrix]:
    try:
        return load_matrices(None)
    except HarnessError:  # reported when that matrix is linted or run
        return []


def _unmatched_axes(place: Place, waiver: Waiver, matrices: Sequence[Matrix]) -> list[Finding]:
    by_matrix = [_labels_by_axis(matrix) for matrix in matrices]
    known: dict[str, set[str]] = {}
    for axes in by_matrix:
        for axis, labels in axes.items():
            known.setdefault(axis, set()).update(labels)
    findings = []
    for axis, written in waiver.axes.items():
        if fold(axis) not in known:
            message = f"this waiver names the axis '{axis}', which no matrix has. {suggestion(axis, known)}"
            findings.append(Finding(place, axis, message))
            continue
        for label in written:
            if fold(label) not in known[fold(axis)]:
                hint = suggestion(fold(label), known[fold(axis)])
                message = f"this waiver names {axis} '{label}', which no matrix has. {hint}"
                findings.append(Finding(place, axis, message))
    if not findings and not any(_has_all(axes, waiver) for axes in by_matrix):
        message = "no one matrix has all the values that this waiver names. Remove an axis, or the waiver."
        findings.append(Finding(place, "axes", message))
    return findings


def _labels_by_axis(matrix: Matrix) -> dict[str, set[str]]:
    axes = {}
    for axis, values in matrix.axes.items():
        axes[fold(axis)] = {fold(str(value.label)) for value in values}
    return axes


def _has_all(axes: dict[str, set[str]], waiver: Waiver) -> bool:
    for axis, labels in waiver.axes.items():
        if axes.get(fold(axis), set()).isdisjoint(map(fold, labels)):
            return False
    return True
