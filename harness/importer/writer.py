"""Builds one matrix from a file's imported cases, and writes it as YAML."""

import json
import math
import textwrap
from collections.abc import Container, Iterable
from typing import Any

from harness.documents import OneLine, Unquoted, typed, yaml_text
from harness.importer.cases import UNSTATED, ImportedCase
from harness.importer.sharing import as_json, shared_settings, without_empty, without_shared
from harness.matrix.case import id_part

_LABEL_WORDS = 4

Labels = dict[str, str | int]


def build_matrix(
    cases: list[ImportedCase], models: list[str], settings: list[dict[str, Any]], tiers: list[str]
) -> tuple[dict[str, Any], list[Labels]]:
    """Return a matrix's axes, cover and settings, and each case's labels, from its model and settings."""
    stated = [axis for axis in UNSTATED if any(axis in case.axes for case in cases)]
    rows: list[Labels] = []
    for case, model in zip(cases, models, strict=True):
        stated_labels = {axis: case.axes.get(axis, UNSTATED[axis]) for axis in stated}
        rows.append({"model": model, **stated_labels})
    shared = shared_settings(settings, agreeing=2)
    # A higher layer adds to the benchmarks of a lower one, so all must agree on these.
    shared |= shared_settings([{"benchmarks": case.benchmarks} for case in cases])
    own = []
    for case, each in zip(cases, settings, strict=True):
        own.append(without_empty(without_shared({**each, "benchmarks": case.benchmarks}, shared)))
    settings_axis = next((axis for axis in stated if _decides(axis, rows, own)), None)
    if settings_axis is None:
        settings_axis = "variant"
        for row, label in zip(rows, _variant_labels(cases, own), strict=True):
            row[settings_axis] = label
    axes: dict[str, Any] = {axis: list(dict.fromkeys(row[axis] for row in rows)) for axis in rows[0]}
    unique = list({tuple(row.values()): row for row in rows}.values())
    matrix: dict[str, Any] = {"axes": axes, "cover": dict.fromkeys(tiers, "all")}
    if len(unique) < math.prod(map(len, axes.values())):
        varying = [axis for axis in axes if axes[axis][1:]]
        matrix["cover"] = dict.fromkeys(tiers, "none")
        matrix["include"] = [{axis: row[axis] for axis in varying} for row in unique]
    if any(own):
        axes[settings_axis] = {row[settings_axis]: each for row, each in zip(rows, own, strict=True)}
    return matrix | without_empty(shared), rows


def _decides(axis: str, rows: list[Labels], own: list[dict[str, Any]]) -> bool:
    """Return whether cases with the same value on this axis have the same settings."""
    pairs = {(row[axis], as_json(settings)) for row, settings in zip(rows, own, strict=True)}
    return len(pairs) == len({row[axis] for row in rows})


def _variant_labels(cases: list[ImportedCase], own: list[dict[str, Any]]) -> list[str]:
    """Return a label for each case's settings, from the words of its name that the others lack."""
    common = set.intersection(*(set(id_part(case.name).split("_")) for case in cases))
    names: dict[str, str] = {}
    for case, settings in zip(cases, own, strict=True):
        known = common | set(id_part(case.model.source).split("_"))
        words = [word for word in id_part(case.name).split("_") if word not in known]
        names.setdefault(as_json(settings), "_".join(words[:_LABEL_WORDS]) if settings else "plain")
    labels = dict(zip(names, distinct(names.values()), strict=True))
    return [labels[as_json(settings)] for settings in own]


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


_WIDTH = 110
_SHORT = 80  # the most characters that a nested mapping may have on one line
_BLOCKS = ("axes", "include", "models", "serve", "additional_config", "env", "tasks", "benchmarks")


def matrix_text(matrix: dict[str, Any], source: str, notes: list[str]) -> str:
    """Return the matrix as a person would write it: short things on one line, and few quotes."""
    lines = _comment(f"Imported from {source}.{' Not carried over:' if notes else ''}", "# ", "# ")
    for note in notes:
        lines += _comment(note, "# - ", "#   ")
    axes = {axis: _lone(values) for axis, values in matrix["axes"].items()}
    body = {key: styled(key, value) for key, value in (matrix | {"axes": axes}).items()}
    return "\n".join([*lines, yaml_text(body)])


def catalog_text(models: dict[str, Any]) -> str:
    heading = "# What several imported files say of one model."
    return f"{heading}\n{yaml_text({'models': styled('models', models)})}"


def _comment(text: str, first: str, later: str) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(
        printable, _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )


def _lone(values: Any) -> Any:
    return values[0] if isinstance(values, list) and len(values) == 1 else values


def styled(key: object, value: Any) -> Any:
    """Return the value, with its short mappings and its flat lists marked to go on one line."""
    if isinstance(value, list):
        items = [styled(None, item) for item in value]
        return items if any(isinstance(item, dict) for item in value) else OneLine(items)
    if not isinstance(value, dict):
        return value
    if key == "env":  # a variable is text whether or not it is quoted
        value = {name: _bare(text) for name, text in value.items()}
    entries = {name: styled(name, item) for name, item in value.items()}
    is_short = (
        len(str(value)) <= _SHORT or {"input", "output"} <= value.keys()
    )  # a benchmark reads best as one line
    if key in _BLOCKS or value.keys() & _BLOCKS or not is_short:
        return entries
    return OneLine(entries)


def _bare(text: Any) -> Any:
    """Return the number or boolean that the text spells exactly, to be written without quotes."""
    value = typed(Unquoted(text)) if isinstance(text, str) else text
    return value if json.dumps(value) == text else text
