"""Reads matrix files into Matrix values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.documents import Document, KeyPath, fold, read_document
from harness.errors import HarnessError, InputError, suggestion
from harness.files import SHIPPED
from harness.matrix.case import DEFAULTS, Layer, Matrix, Pattern, Value, id_part, read_label
from harness.matrix.catalog import CATALOG_NAMES, declared_models, with_known_facts
from harness.matrix.schema import MatrixFile
from harness.matrix.settings import Limited

MAX_COMBINATIONS = 1_000_000
MAX_AXIS_VALUES = 1_000


def matrix_files(paths: Sequence[Path] | None) -> list[Path]:
    """The files under ``paths``; by default under ./matrices, or else the packaged ones."""
    if not paths:
        paths = [
            Path("matrices") if any(map(_is_matrix, Path("matrices").rglob("*"))) else SHIPPED / "matrices"
        ]
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise HarnessError(f"{path}: no such matrix file or folder.")
        for file in sorted(filter(_is_matrix, path.rglob("*"))) if path.is_dir() else [path]:
            if file.name not in CATALOG_NAMES:
                files[file.resolve()] = file
    if not files:
        raise HarnessError(f"no matrix (*.yaml) in {', '.join(map(str, paths))}.")
    return [files[resolved] for resolved in sorted(files)]


def _is_matrix(path: Path) -> bool:
    # Editors and macOS leave hidden companions, such as .#a.yaml and ._a.yaml.
    wanted = path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".")
    return wanted and path.name not in CATALOG_NAMES and path.is_file()


def load_matrices(paths: Sequence[Path] | None) -> list[Matrix]:
    return [read_matrix(file) for file in matrix_files(paths)]


def read_matrix(path: Path) -> Matrix:
    matrix = _Builder(read_document(path)).build()
    for layer in matrix.layers():
        for keys, owner in layer.settings.owned_keys():
            name = ".".join(map(str, keys[1:]))
            raise InputError(layer.place(*keys), f"'{name}' is set by {owner}. Remove it here.", name)
    _check_null_values(matrix)
    return matrix


def _check_null_values(matrix: Matrix) -> None:
    """YAML reads a bare flag, and `{a:1}` with no space, as a key with a null, which would just vanish."""
    entries = [
        (layer, section, name, value)
        for layer in matrix.layers()
        for section in ("serve", "additional_config", "env")
        for name, value in layer.settings.lookup((section,)).items()
    ]
    given = {(section, name) for _, section, name, value in entries if value is not None}
    for layer, section, name, _ in entries:
        if (section, name) not in given and layer.document is matrix.layer.document:
            cause = f"'{name}' has no value. Write `name: value` with a space, and `true` for a flag."
            raise InputError(layer.place(section, name), cause, name)


class _Builder:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.written = document.parse(MatrixFile)
        self.models = declared_models(document, self.written.models)
        self.axes: dict[str, dict[str, Value]] = {}  # by id_part

    def build(self) -> Matrix:
        written = self.written
        built_in = [axis for axis in DEFAULTS if axis in written.axes]
        for axis in built_in + [axis for axis in written.axes if axis not in DEFAULTS]:
            self._add_axis(axis, written.axes[axis])
        excludes = [self._pattern(entry, ("exclude", index)) for index, entry in enumerate(written.exclude)]
        includes = [self._pattern(entry, ("include", index)) for index, entry in enumerate(written.include)]
        if (size := math.prod(map(len, self.axes.values()))) > MAX_COMBINATIONS:
            cause = (
                f"the axes make {size:,} combinations; the limit is {MAX_COMBINATIONS:,}. Split the matrix."
            )
            raise self._error(("axes",), cause)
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
            cause = f"'{axis}' is no built-in axis, and none of its values has settings of its own."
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
            if id_part(label) in self.models:
                return with_known_facts(self.models[id_part(label)])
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
            raise self._error(keys, f"this {keys[0]} names no axis value. Write, say, {{graph: eager}}.")
        return Pattern(values, " ".join(entry.get("why", [])), self.document.place(*keys))

    def _named_value(self, axis: str, label: str, keys: KeyPath) -> Value:
        value, known = self._value(axis, label, keys), self.axes[axis]
        if value.id_part not in known:
            if keys[0] == "exclude" or axis not in DEFAULTS:
                hint = suggestion(label, (str(value.label) for value in known.values()))
                raise self._error(keys, f"the `{axis}` axis has no value '{label}'. {hint}")
            known[value.id_part] = replace(value, covered=False)
        return known[value.id_part]

    def _error(self, keys: KeyPath, cause: str) -> InputError:
        return InputError(self.document.place(*keys), cause, str(keys[-1]))
