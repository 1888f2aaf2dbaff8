"""`npu-matrix doctor`: devices, versions and what this stack supports."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from harness.cards.leases import LockFolder
from harness.engines.detect import diagnose
from harness.files import cache_folder
from harness.planning.options import ENGINE_OPTIONS, declare, engine_options
from harness.platforms.platform import Card, Diagnosis
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    declare(parser.add_argument, *ENGINE_OPTIONS)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    diagnosis = diagnose(engine_options(arguments))
    _examine_folders(diagnosis)
    if arguments.json:
        print(json.dumps(asdict(diagnosis), indent=2))
    else:
        print(printable("\n".join(_lines(diagnosis))))
    return 1 if diagnosis.problems else 0


def _examine_folders(diagnosis: Diagnosis) -> None:
    """Report each folder that a run must write to, and cannot."""
    for folder, variable in ((cache_folder(), "NPU_MATRIX_CACHE"), (LockFolder().path, "NPU_MATRIX_LOCKS")):
        if cause := _write_error(folder):
            diagnosis.problems.append(
                f"{folder} cannot be written: {cause}. Set {variable} to another folder."
            )
    if cause := _write_error(Path("results").absolute()):
        diagnosis.notes.append(
            f"./results cannot be written: {cause}. Give runs another folder with --results."
        )


def _write_error(folder: Path) -> str | None:
    """Return why a file cannot be written in the folder, or None if it can. This creates no folder."""
    while not os.path.lexists(folder):
        folder = folder.absolute().parent
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"x")  # fails on a full disk
    except OSError as error:
        return error.strerror
    return None


def _lines(diagnosis: Diagnosis) -> Iterator[str]:
    facts: dict[str, object] = {
        "backend": diagnosis.backend,
        "chip": diagnosis.soc,
        "engine": diagnosis.python,
        "release": diagnosis.release,
    }
    for name in {**diagnosis.versions, **diagnosis.expected_versions}:
        version = diagnosis.versions.get(name) or "not found"
        if expected := diagnosis.expected_versions.get(name):
            version += f" (the release goes with {expected})"
        facts[name] = version
    facts["graph modes"] = ", ".join(diagnosis.graphs) or None
    facts["max sleep level"] = diagnosis.max_sleep_level
    yield from (f"{name:16} {value}" for name, value in facts.items() if value is not None)
    if diagnosis.devices:
        yield f"\n{'Slot' if diagnosis.backend == 'cpu' else 'Device':6}  Used MB  Total MB  State"
        yield from map(_row, diagnosis.devices)
    yield ""
    yield from (f"Note: {note}" for note in diagnosis.notes)
    yield from (f"Problem: {problem}" for problem in diagnosis.problems)
    if not diagnosis.problems:
        yield "Ready to run."


def _row(card: Card) -> str:
    state = "free"
    if not card.healthy:
        state = "unhealthy"
    elif card.busy:
        state = "busy"
    return f"{card.id:6}  {card.used_mb:7}  {card.memory_mb:8}  {state}"
