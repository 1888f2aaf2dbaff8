"""Build an engine's virtual environment in the user's cache, for `setup-cpu` and `setup-emulator`."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from harness.backends.base import Progress
from harness.backends.pip_settings import uv_settings
from harness.errors import HarnessError

SECONDS = 3600

_RECEIPT = "complete"


def is_built(folder: Path) -> bool:
    return (folder / _RECEIPT).exists()


def build_once(folder: Path, build: Callable[[], None], progress: Progress) -> None:
    """Call ``build`` to fill the folder, unless that is done. Safe to interrupt, and to run twice at once."""
    if is_built(folder):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{folder}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        progress(f"waiting for another process that is making {folder}")
    try:
        with lock.acquire(timeout=SECONDS):
            if not is_built(folder):
                shutil.rmtree(folder, ignore_errors=True)  # what an interrupted build left
                build()
                (folder / _RECEIPT).touch()
    except (Timeout, subprocess.TimeoutExpired):
        raise HarnessError(f"{folder} was not made in {SECONDS} s. Run the command again.") from None
    finally:
        lock.release(force=True)


def forget_if_broken(folder: Path) -> None:
    """Mark an environment as not built if its base interpreter has been removed."""
    if not (folder / "bin" / "python").exists():
        (folder / _RECEIPT).unlink(missing_ok=True)


def create_environment(folder: Path, newest_minor: int) -> None:
    """Use this Python if the engine's wheels exist for it. Otherwise let uv find one."""
    fits = (3, 11) <= sys.version_info[:2] <= (3, newest_minor)
    python = sys.executable if fits else f">=3.11,<3.{newest_minor + 1}"
    uv("venv", "--no-project", "--python", python, str(folder))


def pip_install(folder: Path, *arguments: str) -> None:
    uv("pip", "install", "--python", str(folder), *arguments)


def uv(*arguments: str) -> None:
    from uv import find_uv_bin

    # The system's certificates, as pip uses; and no settings of whatever project the user stands in.
    env = {"UV_SYSTEM_CERTS": "1", "UV_HTTP_TIMEOUT": "300", **uv_settings(), **os.environ}
    command = [find_uv_bin(), *arguments, "--no-config"]
    if subprocess.run(command, env=env, stdout=sys.stderr, timeout=SECONDS).returncode:
        raise HarnessError(
            f"`uv {' '.join(arguments[:2])}` failed. Fix the error above, then run the command again."
        )


def site_packages(folder: Path) -> Path:
    [packages] = folder.glob("lib/python*/site-packages")
    return packages


def declare_package(packages: Path, name: str, version: str, entry_points: str = "") -> None:
    """Write the metadata of a package that no installer put there."""
    record = packages / f"{name}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (record / "entry_points.txt").write_text(entry_points)


def compiler() -> str:
    return os.environ.get("CXX", "g++")


def check_host(engine: str, *, needs_numa: bool) -> None:
    if platform.system() != "Linux":
        raise HarnessError(f"{engine} needs Linux, not {platform.system()}.")
    missing = []
    if not shutil.which(compiler()):
        missing.append(("g++", "g++", "gcc-c++"))
    if needs_numa and not _has_library("libnuma.so.1"):
        missing.append(("libnuma", "libnuma1", "numactl-libs"))
    if missing:
        names, debian, fedora = zip(*missing, strict=True)
        raise HarnessError(
            f"{engine} needs {' and '.join(names)}. "
            f"Run `apt-get install {' '.join(debian)}` or `dnf install {' '.join(fedora)}`."
        )


def _has_library(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True
