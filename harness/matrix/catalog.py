"""Finds the models that a matrix can name."""

import json
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.documents import Document, read_document
from harness.errors import InputError, Place, suggestion
from harness.files import SHIPPED
from harness.matrix.case import Case, Layer, Value, id_part
from harness.matrix.models import Catalog, Model, facts_from_config

CATALOG_NAMES = ("models.yaml", "models.yml")

Declared = dict[str, Value]  # by id_part, as written


def declared_models(document: Document, own: dict[str, Model]) -> Declared:
    """The packaged catalog, then ./matrices, then the one beside the matrix, then its own block."""
    folders = (SHIPPED / "matrices", Path("matrices"), document.path.parent)
    paths = (folder.resolve() / name for folder in folders for name in CATALOG_NAMES)
    catalogs = [read_catalog(path) for path in dict.fromkeys(paths) if path.is_file()]
    declared: Declared = {}
    for entries in (*catalogs, _entries(own, document)):
        for entry in entries:
            declared[entry.id_part] = _completed(entry, declared) if entry.parsed.like else entry
    return declared


def read_catalog(path: Path) -> list[Value]:
    return _parse_catalog(path, path.stat().st_mtime_ns)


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
    """The entry over the model that it is `like`."""
    own: Model = entry.parsed
    if (base := earlier.get(id_part(own.like))) is None:
        hint = suggestion(own.like, (str(value.label) for value in earlier.values()))
        cause = f"no model '{own.like}' is declared before this one. {hint}"
        raise InputError(entry.layers[0].place("like"), cause, "like")
    stated = {key: getattr(own, key) for key in own.model_fields_set}
    if own.source or own.generated:
        stated |= {"source": own.source, "generated": own.generated}
    return replace(entry, parsed=base.parsed.model_copy(update=stated), layers=base.layers + entry.layers)


def with_known_facts(declared: Value) -> Value:
    """The model with its folder resolved, and with the facts that were left out filled in where known."""
    model: Model = declared.parsed
    facts = {"family": id_part(model.family) or re.split(r"(?<=[a-z])[^a-z]", declared.id_part)[0]}
    if model.source:
        layer = declared.layer_with("source")
        folder = layer.document.path.absolute().parent / Path(model.source).expanduser()
        if model.source.startswith((".", "/", "~")) or folder.is_dir():
            facts["source"] = str(folder.resolve())
            stated = _stated_in(folder, layer.place("source"))
            facts |= {fact: value for fact, value in stated.items() if fact not in model.model_fields_set}
    return replace(declared, parsed=model.model_copy(update=facts))


def confirm_dtype(case: Case, folder: Path) -> None:
    """A hub's model is planned before it is downloaded, and its dtype decides rules and baselines."""
    model = case.model
    if model.generated or "dtype" in model.model_fields_set or case.serve.get("dtype", "auto") != "auto":
        return
    place = case.values["model"].layer_with("source").place()
    if (dtype := _stated_in(folder, place).get("dtype", case.dtype)) != case.dtype:
        cause = f"{model.source} is a {dtype} checkpoint, and was planned as {case.dtype}."
        raise InputError(place, f"{cause} Add `dtype: {dtype}` to this model.", "dtype")


def _stated_in(folder: Path, place: Place) -> dict[str, Any]:
    config = folder / "config.json"
    try:
        return facts_from_config(json.loads(config.read_bytes())) if config.is_file() else {}
    except ValueError as error:
        raise InputError(place, f"{config} is not valid JSON: {error}.", "source") from None
