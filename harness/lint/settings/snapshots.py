"""What the scanner found in each published release, for linting with no engine installed.

To add a release, unpack it and its vLLM, and name the two package folders:

    python -m harness.lint.settings.snapshots 0.23.0 SRC/vllm_ascend SRC/vllm
"""

import json
import sys
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

from packaging.version import Version

from harness.files import write_atomically
from harness.lint.settings.config_keys import Keys
from harness.lint.settings.scan import Known, scan

FILE = Path(__file__).with_name("snapshots.json")


@dataclass(frozen=True)
class Snapshots:
    """The contents of snapshots.json."""

    releases: list[str]  # oldest first
    # package -> "env VLLM_PORT" -> the releases that read it, as "0.11.0 to 0.13.0, 0.18.0"
    packages: dict[str, dict[str, str]]

    def nearest(self, release: Version) -> str | None:
        """Return the release's own snapshot, or else the last of its series, as 0.30.0rc2 for 0.30.0."""
        series = [name for name in self.releases if Version(name).release[:2] == release.release[:2]]
        for name in series:
            if Version(name) == release:
                return name
        return series[-1] if series else None

    def known(self, package: str, release: str) -> Known:
        """Return the settings that a package reads in this release."""
        order = {name: index for index, name in enumerate(self.releases)}
        known = set()
        for setting, spans in self.packages[package].items():
            for span in spans.split(","):
                words = span.split()
                if order[words[0]] <= order[release] <= order[words[-1]]:
                    known.add(tuple(setting.split()))
        return frozenset(known)

    def read_by(self) -> dict[Keys, str]:
        """Return the releases that read each setting."""
        releases = {}
        for settings in self.packages.values():
            for setting, spans in settings.items():
                releases[tuple(setting.split())] = spans
        return releases


@cache
def shipped() -> Snapshots:
    return Snapshots(**json.loads(FILE.read_bytes()))


def with_release(old: Snapshots, release: str, plugin: Path, vllm: Path) -> Snapshots:
    releases = sorted({*old.releases, release}, key=Version)
    packages = {}
    for package, folder in (("vllm_ascend", plugin), ("vllm", vllm)):
        known = {name: scan(folder) if name == release else old.known(package, name) for name in releases}
        settings = sorted(frozenset().union(*known.values()))
        packages[package] = {" ".join(keys): _spans(keys, known) for keys in settings}
    return Snapshots(releases, packages)


def _spans(keys: Keys, known: dict[str, Known]) -> str:
    runs = (list(run) for read, run in groupby(known, lambda release: keys in known[release]) if read)
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else run[0] for run in runs)


if __name__ == "__main__":
    version, plugin_folder, vllm_folder = sys.argv[1:]
    updated = with_release(shipped(), version, Path(plugin_folder), Path(vllm_folder))
    write_atomically(FILE, json.dumps(vars(updated), indent=1) + "\n")
