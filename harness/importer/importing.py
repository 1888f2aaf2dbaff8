"""Imports files one by one. Each becomes one matrix, which is read back before it is kept."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from harness.documents import read_document
from harness.errors import HarnessError, InputError
from harness.files import write_atomically
from harness.importer.cases import CannotImport, ImportedCase
from harness.importer.formats import (
    ExternalDpFile,
    InternalDpFile,
    LmEvalFile,
    SingleNodeFile,
    other_key_notes,
)
from harness.importer.models import ImportedModels
from harness.importer.readers import external_dp_case, internal_dp_case, lm_eval_case, single_node_case
from harness.importer.schedule import Schedule, Workflows
from harness.importer.sharing import without_empty
from harness.importer.writer import Labels, build_matrix, catalog_text, distinct, matrix_text
from harness.matrix.case import Case, id_part
from harness.matrix.catalog import CATALOG_NAMES
from harness.matrix.loading import matrix_files, read_matrix
from harness.matrix.settings import UNSET, merge


@dataclass(frozen=True)
class Imported:
    file: Path
    matrix: Path
    cases: list[dict[str, str]]  # upstream's `name`, and the `id` that it has now
    tiers: list[str]
    socs: list[str]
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
    catalog_lines: int = 0  # of the entries that the matrices use

    @contextmanager
    def refusing(self, file: Path) -> Iterator[None]:
        """Record an error in this block as the file's refusal, and go on."""
        try:
            yield
        except CannotImport as error:
            self.refused.append(Refused(file, str(error)))
        except HarnessError as error:
            self.refused.append(Refused(file, str(error), needs_fixing=True))


@dataclass(frozen=True, eq=False)
class _Draft:
    """The cases of one file, and the matrix that they will become."""

    file: Path
    target: Path
    cases: list[ImportedCase]


def import_files(paths: Sequence[Path], out: Path, workflows: Workflows) -> Report:
    """Write a matrix in ``out`` for each file, and return what was imported and what was refused."""
    report = Report()
    drafts = []
    for file, name in _named(matrix_files(paths)):
        with report.refusing(file):
            if cases := _read_cases(file, report.refused):
                drafts.append(_Draft(file, out / f"{name}.yaml", cases))
    models = ImportedModels([draft.cases for draft in drafts], out)
    texts = {}
    with tempfile.TemporaryDirectory() as folder:
        write_atomically(Path(folder, CATALOG_NAMES[0]), catalog_text(models.catalog))
        for draft in drafts:
            schedule = workflows.schedule(draft.file, draft.cases[0].hardware)
            with report.refusing(draft.file):
                imported, texts[draft] = _convert(draft, models, schedule, Path(folder))
                report.imported.append(imported)
    report.catalog_lines = models.save([case for draft in texts for case in draft.cases])
    for draft, text in texts.items():
        if not draft.target.exists():
            write_atomically(draft.target, text)
    return report


def _named(files: list[Path]) -> Iterator[tuple[Path, str]]:
    """Return each file with a name of its own, which also ends its case IDs."""
    reserved = ("models", "refused")  # the catalog's file, and the last word of an expected refusal
    return zip(files, distinct((id_part(file.stem) or "imported" for file in files), reserved), strict=True)


def _read_cases(file: Path, refused: list[Refused]) -> list[ImportedCase]:
    document = read_document(file)
    keys = document.data if isinstance(document.data, dict) else {}
    if "templates" in keys:
        return [external_dp_case(document.parse(ExternalDpFile))]
    if "deployment" in keys:
        return [internal_dp_case(document.parse(InternalDpFile))]
    if "model_name" in keys:
        return [lm_eval_case(document.parse(LmEvalFile))]
    if "test_cases" not in keys:
        raise CannotImport(
            "not a case file: it has none of the keys test_cases, deployment, templates and model_name"
        )
    written, cases = document.parse(SingleNodeFile), []
    for test in written.test_cases:
        try:
            cases.append(single_node_case(test))
            cases[-1].notes += other_key_notes(written)
        except CannotImport as error:
            refused.append(Refused(file, str(error), test.name))
    return cases


def _convert(
    draft: _Draft, models: ImportedModels, schedule: Schedule, scratch: Path
) -> tuple[Imported, str]:
    """Return what a file becomes, and the text of its matrix."""
    file, target, cases = draft.file, draft.target, draft.cases
    block, model_names = models.of_matrix(cases)
    body, rows = build_matrix(cases, model_names, [*map(models.own_settings, cases)], schedule.tiers)
    head = {"backend": "ascend", "name": target.stem, "socs": schedule.socs}
    notes = list(dict.fromkeys([*schedule.notes, *(note for case in cases for note in case.notes)]))
    text = matrix_text(without_empty({**head, **body, "models": block}), file.name, notes)
    ids = _read_back(scratch / "draft.yaml", text, cases, rows)
    if os.path.lexists(target) and not (target.is_file() and target.read_bytes() == text.encode()):
        raise HarnessError(f"{target} exists and differs. Move it away, or choose another --out.")
    names = [{"name": case.name, "id": case_id} for case, case_id in zip(cases, ids, strict=True)]
    lines = len(file.read_bytes().splitlines()), text.count("\n")
    return Imported(file, target, names, schedule.tiers, schedule.socs, notes, *lines), text


def _read_back(draft: Path, text: str, cases: list[ImportedCase], rows: list[Labels]) -> list[str]:
    """Load the text as a matrix, check that each case has its settings, and return the case IDs."""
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
        for server in loaded.roles.values() or [loaded]:
            _require_settings(server, case)
        ids.append(loaded.id)
    return ids


def _require_settings(server: Case, case: ImportedCase) -> None:
    read = {"serve": server.serve, "additional_config": server.additional_config, "env": server.env}
    for section, found in read.items():
        wanted = case.settings.get(section, {})
        if server.role:
            wanted = merge(wanted, case.settings.get(server.role, {}).get(section, {}))
        if changed := [key for key, value in wanted.items() if found.get(key, UNSET) != value]:
            raise CannotImport(f"a matrix cannot hold the value of {changed[0]} (there, null unsets a key)")
