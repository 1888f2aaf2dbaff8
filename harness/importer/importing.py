"""Imports files one by one. Each becomes one matrix, which is read back before it is kept."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.documents import read_document
from harness.errors import HarnessError, InputError
from harness.files import write_atomically
from harness.importer.cases import CannotImport, ImportedCase
from harness.importer.formats import InternalDpFile, LmEvalFile, SingleNodeFile, other_key_notes
from harness.importer.readers import internal_dp_case, lm_eval_case, single_node_case
from harness.importer.writer import Labels, build_matrix, distinct, matrix_text
from harness.matrix.case import Case, id_part
from harness.matrix.loading import matrix_files, read_matrix
from harness.matrix.settings import UNSET


@dataclass(frozen=True)
class Imported:
    file: Path
    matrix: Path
    cases: list[dict[str, str]]  # upstream's `name`, and the `id` that it has now
    notes: list[str]  # what was not carried over
    lines_before: int
    lines_after: int


@dataclass(frozen=True)
class Refused:
    file: Path
    reason: str
    case: str | None = None  # None: the whole file
    needs_fixing: bool = False  # a broken file or a clash, not a kind that is not supported


@dataclass
class Report:
    imported: list[Imported] = field(default_factory=list)
    refused: list[Refused] = field(default_factory=list)


def import_files(paths: Sequence[Path], out: Path) -> Report:
    """Write a matrix in ``out`` for each file, and return what was imported and what was refused."""
    report = Report()
    for file, name in _named(matrix_files(paths)):
        try:
            if cases := _read_cases(file, report.refused):
                report.imported.append(_write_matrix(file, cases, out / f"{name}.yaml"))
        except CannotImport as error:
            report.refused.append(Refused(file, str(error)))
        except HarnessError as error:
            report.refused.append(Refused(file, str(error), needs_fixing=True))
    return report


def _named(files: list[Path]) -> Iterator[tuple[Path, str]]:
    """Return each file with a name of its own, which also ends its case IDs."""
    reserved = ("models", "refused")  # the catalog's file, and the last word of an expected refusal
    return zip(files, distinct((id_part(file.stem) or "imported" for file in files), reserved), strict=True)


def _read_cases(file: Path, refused: list[Refused]) -> list[ImportedCase]:
    document = read_document(file)
    keys = document.data if isinstance(document.data, dict) else {}
    if "templates" in keys:
        raise CannotImport(
            "external data parallelism, with disaggregated prefill behind a proxy, is not supported"
        )
    if "deployment" in keys:
        return [internal_dp_case(document.parse(InternalDpFile))]
    if "model_name" in keys:
        return [lm_eval_case(document.parse(LmEvalFile))]
    if "test_cases" not in keys:
        raise CannotImport("not a case file: it has none of the keys test_cases, deployment and model_name")
    written, cases = document.parse(SingleNodeFile), []
    for test in written.test_cases:
        try:
            cases.append(single_node_case(test))
            cases[-1].notes += other_key_notes(written)
        except CannotImport as error:
            refused.append(Refused(file, str(error), test.name))
    return cases


def _write_matrix(file: Path, cases: list[ImportedCase], target: Path) -> Imported:
    matrix, rows = build_matrix(target.stem, cases)
    notes = list(dict.fromkeys(note for case in cases for note in case.notes))
    text = matrix_text(matrix, file.name, notes)
    ids = _read_back(text, cases, rows)
    try:
        if not os.path.lexists(target):
            write_atomically(target, text)
        elif target.read_bytes() != text.encode():
            raise HarnessError(f"{target} exists and differs. Move it away, or choose another --out.")
    except OSError as error:
        raise HarnessError(f"{target} cannot be written: {error.strerror}.") from None
    names = [{"name": case.name, "id": case_id} for case, case_id in zip(cases, ids, strict=True)]
    return Imported(file, target, names, notes, len(file.read_bytes().splitlines()), text.count("\n"))


def _read_back(text: str, cases: list[ImportedCase], rows: list[Labels]) -> list[str]:
    """Load the text as a matrix, check that each case has its settings, and return the case IDs."""
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft.yaml")
        write_atomically(draft, text)
        try:
            matrix = read_matrix(draft)
        except InputError as error:
            raise CannotImport(f"it would not load as a matrix: {error.cause}") from None
    ids = []
    for case, row in zip(cases, rows, strict=True):
        values = {
            axis: next(v for v in values if v.label == row[axis]) for axis, values in matrix.axes.items()
        }
        loaded = Case(matrix, values)
        read = {"serve": loaded.serve, "additional_config": loaded.additional_config, "env": loaded.env}
        for section, settings in case.settings.items():
            if changed := [key for key, value in settings.items() if read[section].get(key, UNSET) != value]:
                raise CannotImport(
                    f"a matrix cannot hold the value of {changed[0]} (there, null unsets a key)"
                )
        ids.append(loaded.id)
    return ids
