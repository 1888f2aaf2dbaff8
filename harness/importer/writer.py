"""Builds one matrix from a file's imported cases, and writes it as YAML."""

import json
import math
import textwrap
from collections import Counter
from collections.abc import Container, Iterable
from pathlib import PurePath
from typing import Any

from harness.documents import OneLine, Unquoted, typed, yaml_text
from harness.importer.cases import UNSTATED, Checkpoint, ImportedCase
from harness.matrix.case import id_part

_LABEL_WORDS = 4

Labels = dict[str, str | int]


def build_matrix(name: str, cases: list[ImportedCase]) -> tuple[dict[str, Any], list[Labels]]:
    """Return the matrix as its file holds it, and each case's labels in it."""
    models = _model_names(cases)
    stated = [axis for axis in UNSTATED if any(axis in case.axes for case in cases)]
    rows: list[Labels] = []
    for case in cases:
        stated_labels = {axis: case.axes.get(axis, UNSTATED[axis]) for axis in stated}
        rows.append({"model": models[case.model], **stated_labels})
    shared = _shared([case.settings for case in cases])
    own = [_without_empty(_not_shared(case.settings, shared)) for case in cases]
    settings_axis = next((axis for axis in stated if _decides(axis, rows, own)), None)
    if settings_axis is None:
        settings_axis = "variant"
        for row, label in zip(rows, _variant_labels(cases, own), strict=True):
            row[settings_axis] = label
    axes: dict[str, Any] = {axis: list(dict.fromkeys(row[axis] for row in rows)) for axis in rows[0]}
    unique = list({tuple(row.values()): row for row in rows}.values())
    matrix: dict[str, Any] = {"backend": "ascend", "name": name, "axes": axes}
    if len(unique) < math.prod(map(len, axes.values())):
        varying = [axis for axis in axes if axes[axis][1:]]
        matrix["cover"] = "none"
        matrix["include"] = [{axis: row[axis] for axis in varying} for row in unique]
    elif sum(len(labels) > 1 for labels in axes.values()) > 1:
        matrix["cover"] = "all"
    if any(own):
        axes[settings_axis] = {row[settings_axis]: settings for row, settings in zip(rows, own, strict=True)}
    matrix["models"] = {
        models[case.model]: _without_empty({**case.model.entry(), "tasks": case.tasks}) for case in cases
    }
    return matrix | _without_empty(shared), rows


def _model_names(cases: list[ImportedCase]) -> dict[Checkpoint, str]:
    models = list(dict.fromkeys(case.model for case in cases))
    return dict(zip(models, distinct([PurePath(model.source).name for model in models]), strict=True))


def _shared(settings: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the most common value of each key that all the settings have."""
    shared = {}
    for key in settings[0]:
        values = [each[key] for each in settings if key in each]
        objects = [value for value in values if isinstance(value, dict)]
        if len(objects) == len(settings):
            if (common := _shared(objects)) or not any(objects):
                shared[key] = common
        elif len(values) == len(settings) and not objects:
            usual, count = Counter(map(_as_json, values)).most_common(1)[0]
            if count >= min(2, len(settings)):
                shared[key] = json.loads(usual)
    return shared


def _not_shared(settings: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    rest: dict[str, Any] = {}
    for key, value in settings.items():
        if key in shared and isinstance(value, dict):
            rest |= _without_empty({key: _not_shared(value, shared[key])})
        elif key not in shared or _as_json(value) != _as_json(shared[key]):
            rest[key] = value
    return rest


def _decides(axis: str, rows: list[Labels], own: list[dict[str, Any]]) -> bool:
    """Return whether cases with the same value on this axis have the same settings."""
    pairs = {(row[axis], _as_json(settings)) for row, settings in zip(rows, own, strict=True)}
    return len(pairs) == len({row[axis] for row in rows})


def _variant_labels(cases: list[ImportedCase], own: list[dict[str, Any]]) -> list[str]:
    """Return a label for each case's settings, from the words of its name that the others lack."""
    common = set.intersection(*(set(id_part(case.name).split("_")) for case in cases))
    names: dict[str, str] = {}
    for case, settings in zip(cases, own, strict=True):
        known = common | set(id_part(case.model.source).split("_"))
        words = [word for word in id_part(case.name).split("_") if word not in known]
        names.setdefault(_as_json(settings), "_".join(words[:_LABEL_WORDS]) if settings else "plain")
    labels = dict(zip(names, distinct(names.values()), strict=True))
    return [labels[_as_json(settings)] for settings in own]


def distinct(names: Iterable[str], reserved: Container[str] = ()) -> list[str]:
    """Return the names, numbered where need be so that they differ in a case ID too."""
    labels: dict[str, str] = {}
    for name in names:
        label = first = name.lower() if id_part(name) else "plain"
        number = 1
        while id_part(label) in labels or id_part(label) in reserved:
            number += 1
            label = f"{first}_{number}"
        labels[id_part(label)] = label
    return list(labels.values())


def _as_json(value: Any) -> str:
    """Return text by which to compare values, since in Python 1 equals true."""
    return json.dumps(value, sort_keys=True)


def _without_empty(sections: dict[str, Any]) -> dict[str, Any]:
    return {name: section for name, section in sections.items() if section}


_WIDTH = 110
_SHORT = 80  # the most characters that a nested mapping may have on one line
_BLOCKS = ("axes", "include", "models", "serve", "additional_config", "env", "tasks")


def matrix_text(matrix: dict[str, Any], source: str, notes: list[str]) -> str:
    """Return the matrix as a person would write it: short things on one line, and few quotes."""
    lines = _comment(f"Imported from {source}.{' Not carried over:' if notes else ''}", "# ", "# ")
    for note in notes:
        lines += _comment(note, "# - ", "#   ")
    axes = {axis: _lone(values) for axis, values in matrix["axes"].items()}
    body = {key: _styled(key, value) for key, value in (matrix | {"axes": axes}).items()}
    return "\n".join([*lines, yaml_text(body)])


def _comment(text: str, first: str, later: str) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(
        printable, _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )


def _lone(values: Any) -> Any:
    return values[0] if isinstance(values, list) and len(values) == 1 else values


def _styled(key: object, value: Any) -> Any:
    """Return the value, with its short mappings and its flat lists marked to go on one line."""
    if isinstance(value, list):
        items = [_styled(None, item) for item in value]
        return items if any(isinstance(item, dict) for item in value) else OneLine(items)
    if not isinstance(value, dict):
        return value
    if key == "env":  # a variable is text whether or not it is quoted
        value = {name: _bare(text) for name, text in value.items()}
    entries = {name: _styled(name, item) for name, item in value.items()}
    if key in _BLOCKS or value.keys() & _BLOCKS or len(str(value)) > _SHORT:
        return entries
    return OneLine(entries)


def _bare(text: Any) -> Any:
    """Return the number or boolean that the text spells exactly, to be written without quotes."""
    value = typed(Unquoted(text)) if isinstance(text, str) else text
    return value if json.dumps(value) == text else text
