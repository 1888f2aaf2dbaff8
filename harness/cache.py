"""Things that are made once and kept in the user's cache."""

import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from harness.errors import HarnessError
from harness.files import cache_folder, write_atomically
from harness.terminal import Progress

BUILD_SECONDS = 3600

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
        with lock.acquire(timeout=BUILD_SECONDS):
            if not is_built(folder):
                shutil.rmtree(folder, ignore_errors=True)  # what an interrupted build left
                build()
                (folder / _RECEIPT).touch()
    except (Timeout, subprocess.TimeoutExpired):
        raise HarnessError(f"{folder} was not made in {BUILD_SECONDS} s. Run the command again.") from None
    finally:
        lock.release(force=True)


def mark_unbuilt(folder: Path) -> None:
    (folder / _RECEIPT).unlink(missing_ok=True)


def cached_text(name: str, compute: Callable[[], str]) -> str:
    """Return the cache's file of this name, or compute and keep it. A cache that fails only costs time."""
    file = cache_folder() / name
    with suppress(OSError, ValueError):
        if text := file.read_text(encoding="utf-8"):
            return text
    text = compute()
    with suppress(OSError):
        write_atomically(file, text)
    return text
