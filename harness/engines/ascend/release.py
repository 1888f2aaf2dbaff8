"""What a release of vllm-ascend can do, read from its source if that is available."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.version import InvalidVersion, Version

from harness.documents import Schema, read_document
from harness.errors import HarnessError
from harness.matrix.settings import in_range

# The graph axis in vLLM's words. GE is no ACL graph, and has a switch of its own.
CUDAGRAPH_MODES = {
    "eager": "NONE",
    "acl": "PIECEWISE",
    "acl_decode": "FULL_DECODE_ONLY",
    "acl_full": "FULL",
    "acl_both": "FULL_AND_PIECEWISE",
    "ge": "NONE",
}


class Feature(Schema):
    """One way in which releases differ, and how to find it in their source."""

    says: str
    releases: str
    source: str
    has: str = ""
    lacks: str = ""

    def holds(self, version: Version, packages: dict[str, Path | None]) -> bool:
        """Return whether a release has this feature: by its source if that is given, else by its version."""
        package, _, files = self.source.partition("/")
        folder = packages.get(package)
        if folder is None:
            return in_range(version, self.releases)
        pattern = re.compile((self.has or self.lacks).encode())
        found = any(pattern.search(file.read_bytes()) for file in folder.glob(files))
        return found == bool(self.has)


class ReleaseData(Schema):
    """The contents of releases.yaml."""

    oldest: str
    assumed: str
    features: dict[str, Feature]
    ge_model_types: list[str]
    stacks: dict[str, dict[str, str]]


@cache
def release_data() -> ReleaseData:
    return read_document(Path(__file__).with_name("releases.yaml")).parse(ReleaseData)


@dataclass(frozen=True)
class Release:
    """One version or build of vllm-ascend, and its features."""

    version: Version  # for a development tree, the release that it behaves like
    features: frozenset[str]
    reported: str  # what it calls itself
    plugin: Path | None = None  # the vllm_ascend and vllm package folders, if available
    vllm: Path | None = None

    def __str__(self) -> str:
        is_alias = self.is_supported and self.reported != str(self.version)
        return f"{self.reported} (like {self.version})" if is_alias else self.reported

    def has(self, feature: str) -> bool:
        assert feature in release_data().features, feature
        return feature in self.features

    @property
    def stack(self) -> dict[str, str]:
        """Return the versions of vllm, torch, torch_npu and cann that go with it, if known."""
        for name, stack in release_data().stacks.items():
            if Version(name).release == self.version.release:
                return stack
        return {}

    @property
    def graphs(self) -> list[str]:
        """Return the values of the graph axis that it runs as they are labelled."""
        return [graph for graph in CUDAGRAPH_MODES if graph not in release_data().features or self.has(graph)]

    @property
    def max_sleep_level(self) -> int:
        return 2 if self.has("sleep_keeps_buffers") else 1

    @property
    def is_supported(self) -> bool:
        return self.version >= Version(release_data().oldest)

    def check_supported(self) -> None:
        if not self.is_supported:
            raise HarnessError(f"vllm-ascend {self} is too old. Install {release_data().oldest} or later.")


def named_release(name: str) -> Release:
    """Return the release with this version number."""
    try:
        version = Version(name)
    except InvalidVersion:
        raise HarnessError(
            f"--release {name}: neither a version, such as 0.23.0, nor a checkout of vllm-ascend."
        ) from None
    return Release(version, _features(version, None, None), str(version))


def release_of_tree(plugin: Path, reported: str, vllm: Path | None = None, vllm_version: str = "") -> Release:
    """Return the release whose `vllm_ascend` package is the folder ``plugin``."""
    version = _version(reported)
    if version.is_devrelease or version.local or not any(version.release):
        version = _most_alike(plugin, version, _version(vllm_version))
    return Release(version, _features(version, plugin, vllm), reported or "checkout", plugin, vllm)


def _most_alike(plugin: Path, reported: Version, vllm: Version) -> Version:
    """Return the release most like a development build, whose own number can be many releases too old."""
    found = _features(reported, plugin, None)
    if not found & {"nz_variable", "nz_key"}:  # older than any release that is described
        return reported
    own = {
        name for name, feature in release_data().features.items() if feature.source.startswith("vllm_ascend/")
    }

    def likeness(release: Release) -> tuple[int, bool, bool, Version]:
        same_vllm = Version(release.stack["vllm"]).release == vllm.release
        same_number = release.version.release[:2] == reported.release[:2]
        return -len((release.features ^ found) & own), same_vllm, same_number, release.version

    known = map(named_release, release_data().stacks)
    # By minor version, since the builds that follow 0.11.0 on its branch are called 0.11.1.devN.
    candidates = [release for release in known if release.version.release[:2] >= reported.release[:2]]
    return max(candidates, key=likeness).version if candidates else reported


def _features(version: Version, plugin: Path | None, vllm: Path | None) -> frozenset[str]:
    packages = {"vllm_ascend": plugin, "vllm": vllm}
    return frozenset(
        name for name, feature in release_data().features.items() if feature.holds(version, packages)
    )


def _version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        return Version("0")
