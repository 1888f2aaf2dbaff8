"""Removes or moves the dead settings that lint found, in the files that hold them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.documents import OneLine, Unquoted, fold, typed
from harness.editing import CannotEdit, Editor
from harness.engines.engine import Engine
from harness.errors import Finding, HarnessError
from harness.files import SHIPPED
from harness.lint.files import layers_that_apply, open_engines
from harness.lint.settings.config_keys import Keys
from harness.lint.settings.linter import DeadSetting, display_name
from harness.matrix.case import Layer, Matrix
from harness.matrix.settings import OWNED, UNSET
from harness.platforms.platform import Options


@dataclass(frozen=True)
class _Change:
    """One setting of one layer, and where it goes."""

    layer: Layer
    keys: Keys
    target: Keys | None  # None removes it
    message: str

    def path(self, keys: Keys) -> Keys:
        return (*map(str, self.layer.keys), *keys)


def fix_settings(matrices: Sequence[Matrix], options: Options) -> list[Finding]:
    """Edit the files, and return each change at the line where the setting was."""
    groups: dict[tuple[Path, Keys], dict[Keys, _Change]] = defaultdict(dict)
    for engine in open_engines(matrices, options):
        if engine.describe().get("vllm-ascend", "").endswith("(assumed)"):
            raise HarnessError(
                "--fix deletes what one release does not read, and none is installed. Name it with --release."
            )
        for change in _changes(
            [m for m in matrices if m.backend == engine.platform.name], engine, options.soc
        ):
            group = groups[change.layer.document.path.resolve(), change.keys]
            # A model of the catalog comes once for each matrix. If any of them forbids the move, that stands.
            if change.target is None or change.path(()) not in group:
                group[change.path(())] = change
    editors: dict[Path, Editor] = {}
    made = []
    for (file, _), group in groups.items():
        editor = editors.get(file) or Editor(file)
        if not _is_packaged(file) and _apply(editor, list(group.values())):
            editors[file] = editor
            for change in group.values():
                made.append(Finding(change.layer.place(*change.keys), change.keys[-1], change.message))
    for editor in editors.values():
        editor.save()
    return sorted(set(made), key=lambda change: (change.place, change.key))


def _is_packaged(file: Path) -> bool:
    return file.is_relative_to(SHIPPED.resolve() / "matrices") and SHIPPED.resolve() != Path.cwd()


def _changes(matrices: list[Matrix], engine: Engine, soc: str | None) -> Iterator[_Change]:
    found = engine.lint([layer for matrix in matrices for layer in layers_that_apply(matrix, engine, soc)])
    for matrix in matrices:
        layers = matrix.layers()
        for layer in layers:
            for finding in found.get(layer, []):
                if isinstance(finding, DeadSetting) and not finding.is_typo:
                    yield from _changes_of(finding, layer, layers)


def _changes_of(dead: DeadSetting, layer: Layer, layers: list[Layer]) -> Iterator[_Change]:
    """Yield the change of a setting, and of each null that takes it away in another layer."""
    name, target = display_name(dead.keys), dead.replacement
    message = f"Removed {name}."
    if target in OWNED:
        message, target = f"Removed {name}. To set {display_name(target)}, use {OWNED[target]}.", None
    elif target and any(other.settings.lookup(target) is not UNSET for other in _meeting(layer, layers)):
        message, target = f"Removed {name}: {display_name(target)} is set already.", None
    elif target:
        message = f"Moved {name} to {display_name(target)}, where it takes effect."
    yield _Change(layer, dead.keys, target, message)
    for other in layers:
        if other.settings.lookup(dead.keys) is None:
            yield _Change(other, dead.keys, target, message)


def _meeting(layer: Layer, layers: list[Layer]) -> Iterator[Layer]:
    """Yield the layers that one server can have with this one: none of another role or value."""
    for other in layers:
        if layer.role and other.role not in ("", layer.role):
            continue
        is_sibling = layer.keys[:1] == ("axes",) and other.keys[:2] == layer.keys[:2]
        if not is_sibling or other.keys[:3] == layer.keys[:3]:
            yield other


def _apply(editor: Editor, changes: list[_Change]) -> bool:
    """Make the changes of one setting, or none if they would reach other settings through an anchor."""
    original, before = editor.text, editor.values()
    try:
        for change in changes:
            _edit(editor, change)
        after = editor.values()
    except CannotEdit:
        editor.text = original
        return False
    allowed = []
    for change in changes:
        for keys in filter(None, (change.keys, change.target)):
            allowed.append(tuple(map(fold, change.path(keys))))
    differing = [tuple(map(fold, path)) for path in before | after if before.get(path) != after.get(path)]
    if differing and all(any(path[: len(start)] == start for start in allowed) for path in differing):
        return True
    editor.text = original
    return False


def _edit(editor: Editor, change: _Change) -> None:
    source = change.path(change.keys)
    if change.keys[0] == "serve" and not editor.has(source):
        source = (*source[:-1], source[-1].replace("-", "_"))
    comments: list[str] = []
    if editor.has(source):  # layers that share an anchor lose it together
        keep = len(change.layer.keys)
        if not change.target and not _has_other_settings(change):
            keep += 1  # `env: {}` stays, since an axis of one's own needs a value with settings
        comments = editor.remove(source, keep)
    if change.target and not editor.has(change.path(change.target)):
        value = _converted(change.layer.settings.lookup(change.keys), change.target)
        editor.add(change.path(change.target), value, comments)


def _has_other_settings(change: _Change) -> bool:
    settings = change.layer.settings
    return any(getattr(settings, key) for key in settings.model_fields_set - {change.keys[0]})


def _converted(value: Any, target: Keys) -> Any:
    """Return the value as its new place spells it. vllm-ascend reads its switches with int()."""
    if target[0] == "env" and isinstance(value, bool):
        return int(value)
    if isinstance(value, dict | list):
        return json.dumps(value) if target[0] == "env" else OneLine(value)
    number = typed(Unquoted(value)) if isinstance(value, str) else value
    return number if json.dumps(number) == value else value
