"""Where a project keeps its own files, as `[tool.npu-matrix]` in pyproject.toml says."""

import os
import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.errors import HarnessError, InputError, Place, suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PYPROJECT = "pyproject.toml"
_KEYS = ("matrices", "suites", "fixtures", "pools")
# Looked for before the file is parsed, so that a mistake in another project's file is never our error.
_TABLE = re.compile(r"""^\s*\[\s*tool\s*\.\s*["']?npu[-_]matrix["']?\s*\]""", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Folders:
    """A project's own files, relative to the working folder. Only those that it names must exist."""

    matrices: Path = Path("matrices")
    suites: Path = Path("suites")
    fixtures: Path = Path("fixtures")
    pools: Path = Path(".github/pools.yaml")
    declared: bool = False  # a pyproject.toml has the table

    @property
    def baselines(self) -> Path:
        return self.fixtures / "baselines"

    @property
    def waivers(self) -> Path:
        return self.fixtures / "waivers.yaml"


def own_folders() -> Folders:
    """Return the folders that the nearest table names, within this repository, or else the defaults."""
    here = Path.cwd()
    for root in (here, *here.parents):
        file = root / PYPROJECT
        if file.is_file():
            text = file.read_text(encoding="utf-8-sig", errors="replace")
            if _TABLE.search(text):
                return _read_folders(Path(os.path.relpath(file)), text)
        if (root / ".git").exists():
            break
    return Folders()


def _read_folders(file: Path, text: str) -> Folders:
    paths = {key: file.parent / getattr(Folders, key) for key in _KEYS}
    for key, written in _read_table(file, text).items():
        name = key.lower()
        if name not in _KEYS:
            raise InputError(_place(file, text, key), f"unknown key '{key}'. {suggestion(key, _KEYS)}")
        if not isinstance(written, str) or not written.strip():
            raise InputError(_place(file, text, key), f'write one path in quotes, as in {name} = "{name}".')
        paths[name] = file.parent / written.strip()
        # A mistyped folder would leave out its checks or waivers with no word.
        if not paths[name].exists():
            raise InputError(_place(file, text, key), f"there is no {paths[name]}. Correct it, or remove it.")
    return Folders(**paths, declared=True)


@cache
def _read_table(file: Path, text: str) -> dict[str, object]:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise HarnessError(f"{file} is not TOML: {error}") from None
    table = document.get("tool", {}).get("npu-matrix")
    if not isinstance(table, dict):
        raise InputError(Place(file, _table_line(text)), "write the table's name as [tool.npu-matrix].")
    return table


def _table_line(text: str) -> int:
    found = _TABLE.search(text)
    assert found
    return text.count("\n", 0, found.end()) + 1


def _place(file: Path, text: str, key: str) -> Place:
    first = _table_line(text)
    for number, line in enumerate(text.split("\n")[first:], first + 1):
        if line.partition("=")[0].strip(" \t\"'") == key:
            return Place(file, number)
    return Place(file, first)
