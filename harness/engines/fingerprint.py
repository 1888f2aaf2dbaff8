"""A fingerprint of the engine's code. Users edit the engine and keep its version number.

It depends on contents alone, so that two hosts with the same build have the same fingerprint.
"""

import contextlib
import hashlib
import os
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.cache import cached_text
from harness.files import ENGINE_PATH

_PACKAGES = ("vllm", "vllm_ascend", "torch_npu")
# These change answers too, but nobody edits them in place, so their versions are enough.
_LIBRARIES = ("torch", "transformers", "tokenizers", "triton", "triton_ascend", "numpy")
_LARGE_BYTES = 1 << 20


def describe_code(folders: Mapping[str, Path]) -> dict[str, str]:
    """Return the fingerprint, and the commit of each checkout. ``folders`` are packages by import name."""
    if "vllm" not in folders:
        return {}
    described = {}
    parts = [digest_folder(ENGINE_PATH)]
    for name in _PACKAGES:
        if name not in folders:
            continue
        parts.append(digest_folder(folders[name]))
        if commit := _commit(folders[name].parent):
            described[f"{name.replace('_', '-')} commit"] = commit
    if "torch" in folders:
        parts += library_versions(folders["torch"].parent)
    described["fingerprint"] = hashlib.sha256(" ".join(parts).encode()).hexdigest()[:12]
    return described


def library_versions(site_packages: Path) -> list[str]:
    """Return the name and version of each installed library that takes part in computing an answer."""
    versions = []
    for name in _LIBRARIES:
        versions += sorted(record.stem for record in site_packages.glob(f"{name}-*.dist-info"))
    return versions


def digest_folder(folder: Path) -> str:
    """Return a hash of the names and contents of a package's files."""
    digest = hashlib.sha256()
    for file in _files(folder):
        # A dangling link or an unreadable file is nothing that the engine can load either.
        with contextlib.suppress(OSError):
            digest.update(os.fsencode(file.removeprefix(str(folder))) + _digest_file(Path(file)).encode())
    return digest.hexdigest()


def _files(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if name != "__pycache__" and not name.startswith("."))
        for name in sorted(names):
            if not name.startswith("."):
                yield f"{parent}/{name}"


def _digest_file(file: Path) -> str:
    stat = file.stat()
    if stat.st_size < _LARGE_BYTES:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    # Compiled kernels take hundreds of MB, so each is read only once. No program can set ctime back.
    state = repr((file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    name = hashlib.sha256(state.encode()).hexdigest()[:20]
    return cached_text(f"fingerprints/{name}", lambda: _digest_large_file(file))


def _digest_large_file(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(_LARGE_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _commit(checkout: Path) -> str:
    # Git must not search upwards: it would find the project that holds the virtual environment.
    if not (checkout / ".git").exists():
        return ""
    command = ["git", f"--git-dir={checkout / '.git'}", "rev-parse", "--verify", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip()[:12]
    except (OSError, subprocess.TimeoutExpired):
        return ""
