"""Writes a run's record so that a kill or a full disk at any moment leaves all that finished."""

import contextlib
import fcntl
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from harness.errors import HarnessError
from harness.files import write_atomically
from harness.results.junit import write_junit
from harness.results.record import CASE_FILE_NAME, FILE_NAME, CaseResult, Run, StoredVerdict, case_folder
from harness.results.verdict import run_verdict

LATEST = Path("results", "latest")

_JUNIT_NAME = "junit.xml"
_LOCK_NAME = ".npu-matrix.lock"
_RESERVE_BYTES = 1 << 20
_QUICK_SAVE_SECONDS = 0.02
_PAUSE_PER_SAVE = 50  # so that saving takes at most a fiftieth of a large run


def claim_folder(folder: Path) -> BinaryIO:
    """Lock a run's folder, and clear what an earlier run left. Closing the returned file unlocks it."""
    folder.mkdir(parents=True, exist_ok=True)
    used_before = (folder / _LOCK_NAME).exists() or (folder / FILE_NAME).exists()
    with contextlib.ExitStack() as undo:
        lock = undo.enter_context((folder / _LOCK_NAME).open("ab"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HarnessError(
                f"another run is writing into {folder}. Give each run its own --results."
            ) from None
        # They would pass for the verdict of a run that ends before it has a record of its own.
        for file in (folder / FILE_NAME, folder / _JUNIT_NAME):
            if file.is_file():
                file.replace(f"{file}.old")
        if used_before:  # a reference that failed there would not be tried again
            shutil.rmtree(folder / "references", ignore_errors=True)
        undo.pop_all()
    return lock


def link_latest(folder: Path) -> None:
    """Point `latest`, beside the run's folder, at it."""
    draft = folder.with_name(f".{folder.name}")
    draft.symlink_to(folder.name)
    draft.replace(folder.with_name(LATEST.name))


def unlink_latest() -> None:
    """Remove the link to the previous run, if there is one. Its folder stays."""
    with contextlib.suppress(OSError):
        if LATEST.is_symlink():
            LATEST.unlink()


class RecordWriter:
    def __init__(self, folder: Path, run: Run) -> None:
        self.folder, self.run = folder, run
        self._next_save = 0.0
        for case in run.cases:  # left by an earlier run in the same folder
            shutil.rmtree(case_folder(folder, case.id), ignore_errors=True)
        run.save(folder)
        self._reserve = folder / ".reserve"
        self._reserve.write_bytes(bytes(_RESERVE_BYTES))

    def update(self, case: CaseResult) -> bool:
        """False once the disk is full: the record is whole, but the run should stop."""
        return self._with_reserve(lambda: self._save_case(case)) and self._reserve.exists()

    def close(self) -> bool:
        self._reserve.unlink(missing_ok=True)
        return self._with_reserve(self._save_all)

    def _save_case(self, case: CaseResult) -> None:
        write_atomically(case_folder(self.folder, case.id) / CASE_FILE_NAME, case.model_dump_json())
        if (start := time.monotonic()) >= self._next_save:
            spent = -time.thread_time()
            self.run.save(self.folder)
            spent += time.thread_time()
            self._next_save = start + spent * _PAUSE_PER_SAVE if spent > _QUICK_SAVE_SECONDS else 0.0

    def _save_all(self) -> None:
        verdict = run_verdict(self.run)
        self.run.verdict = StoredVerdict(green=verdict.green, whole=verdict.whole, line=verdict.line)
        self.run.save(self.folder)
        write_junit(self.run, self.folder / _JUNIT_NAME)

    def _with_reserve(self, write: Callable[[], None]) -> bool:
        for _ in ("as it is", "with the reserve given back"):
            try:
                write()
            except OSError:
                self._reserve.unlink(missing_ok=True)
            else:
                return True
        return False
