"""Names the imported models, and keeps what several files say of one in the catalog."""

import os
from collections import defaultdict
from pathlib import Path, PurePath
from typing import Any

from harness.editing import CannotEdit, Editor
from harness.errors import HarnessError
from harness.files import write_atomically
from harness.importer.cases import Checkpoint, ImportedCase
from harness.importer.sharing import as_json, shared_settings, without_empty, without_shared
from harness.importer.writer import catalog_text, distinct, styled
from harness.matrix.case import id_part
from harness.matrix.catalog import CATALOG_NAMES, catalog_models
from harness.matrix.models import Model
from harness.matrix.parallel import ROLES


class ImportedModels:
    """The models of one import. Those that several files use get an entry in the catalog of `--out`."""

    def __init__(self, files: list[list[ImportedCase]], out: Path) -> None:
        cases: dict[Checkpoint, list[ImportedCase]] = defaultdict(list)
        file_count: dict[Checkpoint, int] = defaultdict(int)
        for of_file in files:
            for case in of_file:
                cases[case.model].append(case)
            for model in {case.model for case in of_file}:
                file_count[model] += 1
        names = distinct([PurePath(model.source).name for model in cases])
        self._names = dict(zip(cases, names, strict=True))
        self._with_images = {model for model in cases if any(case.images for case in cases[model])}
        existing = [out / name for name in CATALOG_NAMES if os.path.lexists(out / name)]
        self._file = existing[-1] if existing else out / CATALOG_NAMES[0]
        self.catalog: dict[str, dict[str, Any]] = {}
        self._present: set[str] = set()
        declared = {model.id_part: model.parsed for model in catalog_models(out)}
        for model, name in self._names.items():
            if file_count[model] > 1:
                self._offer(name, self._shared_entry(model, cases[model]), declared.get(id_part(name)))

    def _offer(self, name: str, entry: dict[str, Any], declared: Model | None) -> None:
        """Take an entry, unless it would replace a different model that other matrices may name."""
        if declared is None:
            self.catalog[name] = entry
        elif declared.model_dump() == Model.model_validate(entry).model_dump():
            self.catalog[name] = entry
            self._present.add(name)

    def _entry(self, model: Checkpoint) -> dict[str, Any]:
        return without_empty({**model._asdict(), "images": model in self._with_images})

    def _shared_entry(self, model: Checkpoint, cases: list[ImportedCase]) -> dict[str, Any]:
        """Return what all the cases have. Only whole options, so that any matrix can use the entry."""
        shared: dict[str, Any] = {}
        for section in ("serve", "additional_config", "env"):
            shared[section] = {}
            for key, value in cases[0].settings.get(section, {}).items():
                if all(_has_exactly(case, section, key, value) for case in cases):
                    shared[section][key] = value
        shared |= shared_settings([{"tasks": case.tasks} for case in cases])
        return self._entry(model) | without_empty(shared)

    def own_settings(self, case: ImportedCase) -> dict[str, Any]:
        """Return the case's settings that the catalog does not hold."""
        return without_shared(case.settings, self.catalog.get(self._names[case.model], {}))

    def of_matrix(self, cases: list[ImportedCase]) -> tuple[dict[str, Any], list[str]]:
        """Return a matrix's `models:` block, and each case's model. Other tasks make another model."""
        block: dict[str, Any] = {}
        labels: dict[tuple[Checkpoint, str], str] = {}
        for model in dict.fromkeys(case.model for case in cases):
            name = self._names[model]
            task_lists = {as_json(case.tasks): case.tasks for case in cases if case.model == model}
            if name not in self.catalog:
                block[name] = self._entry(model)
            for key, tasks in task_lists.items():
                label = name
                if tasks and len(task_lists) > 1:
                    task_names = "-".join(task["name"].partition("_")[0] for task in tasks)
                    taken = {*map(id_part, self._names.values()), *map(id_part, block)}
                    label = distinct([f"{name}-{task_names}"], taken)[0]
                if tasks and "tasks" not in self.catalog.get(name, {}):
                    block.setdefault(label, {"like": name})["tasks"] = tasks
                labels[model, key] = label
        return block, [labels[case.model, as_json(case.tasks)] for case in cases]

    def save(self, cases: list[ImportedCase]) -> int:
        """Make sure that the catalog has the entries that these cases use, and return their lines."""
        names = {self._names[case.model] for case in cases}
        used = {name: entry for name, entry in self.catalog.items() if name in names}
        if missing := {name: entry for name, entry in used.items() if name not in self._present}:
            self._add(missing)
        return catalog_text(used).count("\n") if used else 0

    def _add(self, entries: dict[str, Any]) -> None:
        if not os.path.lexists(self._file):
            write_atomically(self._file, catalog_text(entries))
            return
        editor = Editor(self._file)
        try:
            for name, entry in entries.items():
                editor.add(("models", name), styled(name, entry))
        except CannotEdit:
            raise HarnessError(f"{self._file} has no `models:` block to add to. Move it away.") from None
        editor.save()


def _has_exactly(case: ImportedCase, section: str, key: str, value: Any) -> bool:
    if any(key in case.settings.get(role, {}).get(section, {}) for role in ROLES):
        return False
    return as_json(case.settings.get(section, {}).get(key)) == as_json(value)
