"""Reads matrix files into Matrix values."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.documents import Document, KeyPath, fold, read_document, yaml_files
from harness.errors import HarnessError, InputError, suggestion
from harness.files import SHIPPED
from harness.folders import own_folders
from harness.matrix.case import DEFAULTS, Layer, Matrix, Pattern, Value, id_part, read_label
from harness.matrix.catalog import CATALOG_NAMES, declared_models, find_model, with_known_facts
from harness.matrix.parallel import ROLES, TRANSFER
from harness.matrix.schema import MatrixFile
from harness.matrix.settings import Limited

MAX_COMBINATIONS = 1_000_000
MAX_AXIS_VALUES = 1_000
MAX_INCLUDED = 1_000  # combinations that one `include` lists


def matrix_files(paths: Sequence[Path] | None) -> list[Path]:
    """Return the matrix files under ``paths``; by default under ./matrices, or else the packaged ones."""
    if not paths:
        own = own_folders().matrices
        paths = [own if _matrices_in(own) else SHIPPED / "matrices"]
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise HarnessError(f"{path}: no such matrix file or folder.")
        for file in _matrices_in(path) if path.is_dir() else [path]:
            if file.name not in CATALOG_NAMES:
                files[Path(os.path.realpath(file))] = file
    if not files:
        raise HarnessError(f"no matrix (*.yaml) in {', '.join(map(str, paths))}.")
    return [files[resolved] for resolved in sorted(files)]


def _matrices_in(folder: Path) -> list[Path]:
    return [file for file in yaml_files(folder) if file.name not in CATALOG_NAMES]


def load_matrices(paths: Sequence[Path] | None) -> list[Matrix]:
    """Return the matrix in each of `matrix_files`."""
    return [read_matrix(file) for file in matrix_files(paths)]


def read_matrix(path: Path) -> Matrix:
    """Return the matrix in a file. Raises InputError at its first mistake."""
    matrix = _Builder(read_document(path)).build()
    for layer in matrix.layers():
        for keys, owner in layer.settings.owned_keys():
            name = ".".join(map(str, keys[1:]))
            raise InputError(layer.place(*keys), f"'{name}' is set by {owner}. Remove it here.", name)
    _check_null_values(matrix)
    _check_pair_settings(matrix)
    return matrix


def _check_pair_settings(matrix: Matrix) -> None:
    """Refuse settings for a pair that no case would use, and those that the harness fills in."""
    has_pair = any(value.by_role for value in matrix.axes.get("parallel", ()))
    for layer in matrix.layers():
        # A catalog serves many matrices, so its settings may be for the pairs of another one.
        if not has_pair and layer.document is matrix.layer.document:
            for key in sorted(layer.settings.model_fields_set & {*ROLES, "proxy"}):
                cause = f"`{key}` needs a layout with a prefiller and a decoder, such as p_tp1_d_tp1."
                raise InputError(layer.place(key), cause, key)
        if has_pair:
            _check_transfer_config(layer)


def _check_transfer_config(layer: Layer) -> None:
    keys = ("serve", TRANSFER)
    config = layer.settings.serve.get(TRANSFER) or {}
    if not _is_transfer_config(config):
        cause = "expected a mapping, as in {kv_connector: NAME, kv_connector_extra_config: {...}}."
        raise InputError(layer.place(*keys), cause, TRANSFER)
    for name in ("kv_role", "kv_port", "engine_id"):
        if name in config:
            cause = f"'{name}' is set by the harness for a prefiller and a decoder. Remove it here."
            raise InputError(layer.place(*keys, name), cause, name)


def _is_transfer_config(config: Any) -> bool:
    if not isinstance(config, dict):
        return False
    extra = config.get("kv_connector_extra_config") or {}
    if not isinstance(extra, dict):
        return False
    inner = extra.get("connectors") or []
    return isinstance(inner, list) and all(map(_is_transfer_config, inner))


def _check_null_values(matrix: Matrix) -> None:
    """Refuse a null that removes no setting: it is how YAML reads a bare flag, or `{a:1}` with no space."""
    given = set()
    nulls = []
    for layer in matrix.layers():
        for keys, value in _walk(layer.settings.lookup(()), ()):
            if value is None:
                nulls.append((layer, keys))
            else:
                given.add(keys)
    for layer, keys in nulls:
        name = str(keys[-1])
        # A catalog serves many matrices, so its null may be for a setting of another one.
        may_be_unused = layer.document is not matrix.layer.document and ":" not in name
        if keys not in given and not may_be_unused:
            cause = f"'{name}' has no value. Write `name: value` with a space, and `true` for a flag."
            raise InputError(layer.place(*keys), cause, name)


def _walk(settings: dict[str, Any], above: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and value of every key, at any depth."""
    for key, value in settings.items():
        yield (*above, key), value
        if isinstance(value, dict):
            yield from _walk(value, (*above, key))


class _Builder:
    """Turns the labels in a matrix file into values."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.written = document.parse(MatrixFile)
        self.models = declared_models(document, self.written.models)
        self.axes: dict[str, dict[str, Value]] = {}  # by id_part

    def build(self) -> Matrix:
        written = self.written
        built_in = [axis for axis in DEFAULTS if axis in written.axes]
        own = [axis for axis in written.axes if axis not in DEFAULTS]
        for axis in built_in + own:
            self._add_axis(axis, written.axes[axis])
        excludes = [self._pattern(entry, ("exclude", index)) for index, entry in enumerate(written.exclude)]
        includes = [self._pattern(entry, ("include", index)) for index, entry in enumerate(written.include)]
        size = math.prod(map(len, self.axes.values()))
        if size > MAX_COMBINATIONS:
            cause = (
                f"the axes make {size:,} combinations; the limit is {MAX_COMBINATIONS:,}. Split the matrix."
            )
            raise self._error(("axes",), cause)
        if written.name and id_part(written.name) in ("", "refused"):
            raise self._error(("name",), f"'{written.name}' cannot end a case ID. Choose another name.")
        return Matrix(
            path=self.document.path,
            name=id_part(written.name),
            backend=written.backend,
            axes={axis: tuple(values.values()) for axis, values in self.axes.items()},
            cover=written.cover.model_dump(exclude_none=True),
            excludes=tuple(excludes),
            includes=tuple(includes),
            layer=Layer(written, self.document, ()),
        )

    def _add_axis(self, axis: str, written: dict[str, Limited]) -> None:
        keys = ("axes", axis)
        if not 0 < len(written) <= MAX_AXIS_VALUES:
            raise self._error(keys, f"an axis takes 1 to {MAX_AXIS_VALUES:,} values, not {len(written):,}.")
        if axis not in DEFAULTS and not any(settings.model_fields_set for settings in written.values()):
            cause = f"'{axis}' is not a built-in axis, and none of its values has settings of its own."
            raise self._error(keys, f"{cause} {suggestion(axis, DEFAULTS)}")
        values = self.axes[axis] = {}
        for label, settings in written.items():
            value = self._value(axis, label, (*keys, label))
            if value.id_part in values:
                raise self._error((*keys, label), f"'{label}' repeats '{values[value.id_part].label}'.")
            if settings.model_fields_set:
                value = replace(value, layers=(*value.layers, Layer(settings, self.document, (*keys, label))))
            values[value.id_part] = value

    def _value(self, axis: str, label: str, keys: KeyPath) -> Value:
        if axis == "model":
            if model := find_model(label, self.models):
                return with_known_facts(model)
            hint = suggestion(label, (str(value.label) for value in self.models.values()))
            raise self._error(keys, f"unknown model '{label}'. {hint} Or declare it under `models:`.")
        try:
            return read_label(axis, label, self.written.backend)
        except ValueError as error:
            raise self._error(keys, str(error)) from None

    def _pattern(self, entry: dict[str, list[str]], keys: tuple[str, int]) -> Pattern:
        axes = {fold(axis): axis for axis in self.axes}
        values = {}
        for key, labels in entry.items():
            if key == "why":
                continue
            if (axis := axes.get(fold(key))) is None:
                hint = suggestion(key, [*self.axes, "why"])
                raise self._error((*keys, key), f"'{key}' is not an axis of this matrix. {hint}")
            values[axis] = tuple(self._named_value(axis, label, (*keys, key, label)) for label in labels)
        if not values or not all(values.values()):
            raise self._error(keys, f"this {keys[0]} names no axis value. Write one, as in {{graph: eager}}.")
        count = math.prod(map(len, values.values()))
        if keys[0] == "include" and count > MAX_INCLUDED:
            cause = f"this include lists {count:,} combinations; the limit is {MAX_INCLUDED:,}. Use a cover."
            raise self._error(keys, cause)
        return Pattern(values, " ".join(entry.get("why", [])), self.document.place(*keys))

    def _named_value(self, axis: str, label: str, keys: KeyPath) -> Value:
        value = self._value(axis, label, keys)
        known = self.axes[axis]
        found = known.get(value.id_part)
        if found and (axis in DEFAULTS or found.is_named(label)):
            return found
        if keys[0] == "exclude" or axis not in DEFAULTS:
            hint = suggestion(label, (str(value.label) for value in known.values()))
            raise self._error(keys, f"the `{axis}` axis has no value '{label}'. {hint}")
        known[value.id_part] = replace(value, covered=False)
        return known[value.id_part]

    def _error(self, keys: KeyPath, cause: str) -> InputError:
        return InputError(self.document.place(*keys), cause, str(keys[-1]))
