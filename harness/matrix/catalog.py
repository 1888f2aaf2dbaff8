"""Finds the models that a matrix can name."""

import json
import os
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.documents import Document, fold, read_document
from harness.errors import InputError, Place, suggestion
from harness.files import SHIPPED
from harness.folders import own_folders
from harness.matrix.case import Case, Layer, Value, id_part
from harness.matrix.models import Catalog, Model, facts_from_config

CATALOG_NAMES = ("models.yaml", "models.yml")

Declared = dict[str, Value]  # by id_part, as written


def declared_models(document: Document, own: dict[str, Model]) -> Declared:
    """Return the models that a matrix can name.

    Later ones replace earlier: the packaged catalog, ./matrices, the one beside the matrix, its own block.
    """
    declared: Declared = {}
    for entry in catalog_models(document.path.parent) + _entries(own, document):
        _check_name(entry, declared)
        declared[entry.id_part] = _completed(entry, declared) if entry.parsed.like else entry
    return declared


def catalog_models(matrix_folder: Path) -> list[Value]:
    """Return the entries of every catalog that a matrix in this folder reads, in that order."""
    entries = []
    folders = (SHIPPED / "matrices", own_folders().matrices, matrix_folder)
    for folder in dict.fromkeys(folder.resolve() for folder in folders):
        for name in CATALOG_NAMES:
            if os.path.lexists(folder / name):
                entries += read_catalog(folder / name)
    return entries


def find_model(name: str, declared: Declared) -> Value | None:
    """Return the model with this name, if one is declared."""
    model = declared.get(id_part(name))
    return model if model and model.is_named(name) else None


def _check_name(entry: Value, earlier: Declared) -> None:
    name, place = str(entry.label), entry.layers[0].place()
    if not entry.id_part:
        raise InputError(place, f"'{name}' needs a letter or a digit to appear in a case ID.", name)
    other = earlier.get(entry.id_part)
    if other and fold(name) != fold(str(other.label)):
        cause = (
            f"'{name}' and '{other.label}' ({other.layers[-1].place()}) would both be {entry.id_part} in a "
            "case ID. Rename this model, or give it the other's exact name to replace that one."
        )
        raise InputError(place, cause, name)


def read_catalog(path: Path) -> list[Value]:
    """Return the models that a catalog file declares."""
    modified = path.stat().st_mtime_ns if path.exists() else 0
    return _parse_catalog(path, modified)


@lru_cache(maxsize=32)
def _parse_catalog(path: Path, _modified: int) -> list[Value]:
    document = read_document(path)
    return _entries(document.parse(Catalog).models, document)


def _entries(models: dict[str, Model], document: Document) -> list[Value]:
    return [
        Value(name, id_part(name), model, (Layer(model, document, ("models", name)),))
        for name, model in models.items()
    ]


def _completed(entry: Value, earlier: Declared) -> Value:
    """Return the entry, completed from the model that it is `like`."""
    own: Model = entry.parsed
    base = find_model(own.like, earlier)
    if base is None:
        hint = suggestion(own.like, (str(value.label) for value in earlier.values()))
        cause = f"no model '{own.like}' is declared before this one. {hint}"
        raise InputError(entry.layers[0].place("like"), cause, "like")
    stated = {key: getattr(own, key) for key in own.model_fields_set}
    if own.source or own.generated:
        stated |= {"source": own.source, "generated": own.generated}
    return replace(entry, parsed=base.parsed.model_copy(update=stated), layers=base.layers + entry.layers)


def with_known_facts(declared: Value) -> Value:
    """Return the model with its folder resolved, and with missing facts read from its config.json."""
    model: Model = declared.parsed
    facts = {"family": id_part(model.family) or _first_word(declared.id_part)}
    if model.source:
        layer = declared.layer_with("source")
        folder = layer.document.path.absolute().parent / Path(model.source).expanduser()
        if model.source.startswith((".", "/", "~")) or folder.is_dir():
            facts["source"] = str(folder.resolve())
            stated = _stated_in(folder, layer.place("source"))
            facts |= {fact: value for fact, value in stated.items() if fact not in model.model_fields_set}
    return replace(declared, parsed=model.model_copy(update=facts))


def _first_word(name: str) -> str:
    if hashed := re.match(r"u[0-9a-f]{6}(?![^_])", name):  # see `id_part`
        return hashed[0]
    return re.split(r"(?<=[a-z])[^a-z]", name)[0]


def confirm_dtype(case: Case, folder: Path) -> None:
    """Check the dtype that a hub's model was planned with, now that it is downloaded to ``folder``."""
    model = case.model
    if model.generated or "dtype" in model.model_fields_set or case.serve.get("dtype", "auto") != "auto":
        return
    place = case.values["model"].layer_with("source").place()
    dtype = _stated_in(folder, place).get("dtype", case.dtype)
    if dtype != case.dtype:
        cause = f"{model.source} is a {dtype} checkpoint, and was planned as {case.dtype}."
        raise InputError(place, f"{cause} Add `dtype: {dtype}` to this model.", "dtype")


def _stated_in(folder: Path, place: Place) -> dict[str, Any]:
    file = folder / "config.json"
    try:
        if not file.is_file():
            return {}
        config = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(place, f"{file} cannot be read: {error.strerror}.", "source") from None
    except ValueError as error:
        raise InputError(place, f"{file} is not valid JSON: {error}.", "source") from None
    if not isinstance(config, dict):
        raise InputError(place, f"{file} does not hold a JSON object.", "source")
    return facts_from_config(config)
