"""The published source of vllm-ascend's releases and of the vLLM that goes with each, cached."""

from harness.engines.emulated.sources import unpack_release
from harness.files import cache_folder

# Every stable release, the newest one, and a candidate from each stretch that behaves differently.
RELEASES = (
    "0.11.0",
    "0.12.0rc1",
    "0.13.0",
    "0.18.0",
    "0.23.0.post1",
    "0.25.1rc1",
    "0.26.0rc1",
    "0.30.0rc2",
    "0.35.0rc1",
)

_KEPT = (".py", ".txt", ".yaml", "/Dockerfile", "/additional_config.md")


def source_of(project, version):
    """The unpacked source distribution. Nothing in it is built."""
    folder = cache_folder() / "contract" / f"{project}-{version}"
    if not folder.is_dir():
        unpack_release(project, version, folder, endings=_KEPT)
    return folder
