"""Finds the tiers in which upstream runs a case file, and on which chips."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harness.documents import read_document
from harness.errors import HarnessError
from harness.matrix.case import TIERS
from harness.matrix.settings import SOCS

_CONFIGS = Path(".github/workflows/configs")
_SCHEDULED = ("nightly", "weekly")  # each has a TIER_config.yaml there
_ON_REQUEST = "pr_only"  # a group that no schedule runs
_SOC = re.compile(rf"(?<![a-z0-9])({'|'.join(SOCS)})(?![a-z0-9])", re.I)


class Schedule(NamedTuple):
    """Where the cases of one file run."""

    tiers: list[str]
    socs: list[str]  # empty: on any
    notes: list[str]


class _ScheduledFile(NamedTuple):
    """A case file, as a workflow config lists it."""

    stem: str
    folder: str  # from the root of the checkout, if it is given
    tier: str | None
    soc: str | None


class Workflows:
    """Upstream's workflow configs, with the options that override them."""

    def __init__(self, folder: Path | None, tier: str | None, soc: str | None) -> None:
        if folder and (folder / _CONFIGS).is_dir():
            folder /= _CONFIGS
        if folder and not any(_config_files(folder)):
            raise HarnessError(f"--workflows {folder}: it has no nightly_config.yaml or weekly_config.yaml.")
        self._folder = folder
        self._tier = tier
        self._soc = soc
        self._entries: dict[Path, list[_ScheduledFile]] = {}

    def schedule(self, file: Path, hardware: str) -> Schedule:
        """Return a file's tiers and chips. ``hardware`` is what the file itself says of its chip."""
        folder_tiers = [tier for tier in _SCHEDULED if tier in file.parts]
        entries = self._entries_for(file, folder_tiers)
        tiers = [tier for tier in _SCHEDULED if any(entry.tier == tier for entry in entries)]
        socs = sorted({entry.soc for entry in entries if entry.soc})
        notes = []
        for option, given, listed in (("--tier", self._tier, tiers), ("--soc", self._soc, socs)):
            if given and listed not in ([], [given]):
                notes.append(f"{option} {given} overrides the workflows, which say {' and '.join(listed)}")
        tiers = [self._tier] if self._tier else tiers or folder_tiers[:1]
        if not tiers:
            tiers = [TIERS[-1]]
            notes.append(f"no workflow schedules it, so it is in the {TIERS[-1]} tier")
        if not socs and (named := _soc_in(f"{file.stem} {hardware}")):
            socs = [named]
        socs = [self._soc] if self._soc else socs
        if not socs:
            notes.append("nothing names its chip, so it runs on any. Add `socs:`")
        return Schedule(tiers, socs, notes)

    def _entries_for(self, file: Path, folder_tiers: list[str]) -> list[_ScheduledFile]:
        above = (parent / _CONFIGS for parent in file.absolute().parents)
        folder = self._folder or next(filter(Path.is_dir, above), None)
        if folder is None:
            return []
        if folder not in self._entries:
            self._entries[folder] = []
            for tier, config in _config_files(folder):
                self._entries[folder] += _read_entries(read_document(config).data, tier, None)
        named = [entry for entry in self._entries[folder] if entry.stem == file.stem]
        # Files of one name can be in the folders of both tiers.
        here = [entry for entry in named if entry.folder and file.absolute().parent.match(entry.folder)]
        return here or [entry for entry in named if not folder_tiers or entry.tier in folder_tiers]


def _config_files(folder: Path) -> Iterator[tuple[str, Path]]:
    for tier in _SCHEDULED:
        if (file := folder / f"{tier}_config.yaml").is_file():
            yield tier, file


def _read_entries(node: Any, tier: str | None, soc: str | None) -> Iterator[_ScheduledFile]:
    """Yield the entries at any depth. The nearest key that names a chip, such as a3-560t, gives theirs."""
    if isinstance(node, list):
        for item in node:
            yield from _read_entries(item, tier, soc)
    if not isinstance(node, dict):
        return
    if path := node.get("config_file_path"):
        yield _ScheduledFile(
            Path(str(path)).stem, str(node.get("config_base_path") or "").strip("./"), tier, soc
        )
    if isinstance(models := node.get("model_list"), list):
        for model in models:
            yield _ScheduledFile(str(model), "", tier, soc)
    for key, inner in node.items():
        yield from _read_entries(inner, None if key == _ON_REQUEST else tier, _soc_in(key) or soc)


def _soc_in(text: str) -> str | None:
    found = _SOC.search(text)
    return found[0].lower() if found else None
