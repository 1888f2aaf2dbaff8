"""Where references wait between runs. Any number of runs may want the same one at once."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from harness.errors import HarnessError
from harness.files import cache_folder, write_atomically
from harness.references.data import FORMAT

_LONGEST_WAIT_SECONDS = 3600
_SMALL_BYTES = 1 << 16


def checkpoint_bytes(weights: Path) -> int:
    """Return the size of the weights, which may be there in two formats."""
    sizes = []
    for pattern in ("*.safetensors", "*.bin"):
        sizes.append(sum(file.stat().st_size for file in weights.glob(pattern)))
    return max(sizes)


def cache_name(kind: str, weights: Path, *key: object) -> str:
    """Return a name that changes with the key, and with any file of the checkpoint."""
    files: list[object] = []
    for file in sorted(weights.iterdir()):
        # Download clients keep their notes in hidden files. ModelScope rewrites one at every lookup.
        if file.name.startswith(".") or not file.is_file():
            continue
        stat = file.stat()
        if stat.st_size < _SMALL_BYTES:
            files.append((file.name, hashlib.sha256(file.read_bytes()).hexdigest()))
        else:
            files.append((str(file.resolve()), stat.st_size, stat.st_mtime_ns))
    digest = hashlib.sha256(json.dumps([FORMAT, files, key], sort_keys=True).encode()).hexdigest()
    return f"{kind}-{digest[:20]}"


class Cache:
    """The user's cache of references. Where that cannot be written, the run's own folder stands in."""

    def __init__(self, run_folder: Path) -> None:
        self.run_folder = run_folder
        self._folders = (cache_folder() / "references", run_folder)

    def find(self, name: str) -> Path | None:
        """Return the file, if there is one that this user can read."""
        for folder in self._folders:
            try:
                (folder / name).open("rb").close()
            except OSError:
                continue
            return folder / name
        return None

    def write(self, name: str, text: str) -> None:
        for folder in self._folders:
            try:
                return write_atomically(folder / name, text)
            except OSError as error:
                reason = error.strerror
        raise HarnessError(f"Cannot write {name} into {self.run_folder}: {reason}.")

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Wait for whoever else is making this reference. With no lock, it is at worst made twice."""
        with ExitStack() as stack:
            for folder in self._folders:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(folder / f"{name}.lock", timeout=_LONGEST_WAIT_SECONDS))
                except OSError:  # a timeout is one too
                    continue
                break
            yield
