"""Writes a run's record so that a kill or a full disk at any moment leaves all that finished."""

import argparse
import contextlib
import fcntl
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO
from xml.etree.ElementTree import Element, SubElement, tostring

from harness import log
from harness.errors import HarnessError
from harness.files import write_atomically
from harness.results.record import CASE_FILE_NAME, FILE_NAME, CaseResult, Run, StoredVerdict, case_folder
from harness.results.verdict import RED, case_verdict, check_state, run_verdict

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
        for file in (folder / FILE_NAME, folder / _JUNIT_NAME, folder / log.FILE_NAME):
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


def withdraw_record(words: Sequence[object]) -> None:
    """Put aside the earlier record that this command line, which pytest refused, would have replaced."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--results", type=Path, nargs="?")
    folder = parser.parse_known_args(list(map(str, words)))[0].results
    if folder is None:
        unlink_latest()
    elif folder.is_dir():
        with contextlib.suppress(HarnessError, OSError):
            claim_folder(folder).close()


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


_TAGS = {"passed": "", "failed": "failure", "error": "error", "skipped": "skipped", "waived": "skipped"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_junit(run: Run, path: Path) -> None:
    """Write a test case for each check, and for whatever else the verdict names."""
    verdict = run_verdict(run)
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="npu-matrix")
    SubElement(SubElement(suite, "properties"), "property", name="verdict", value=verdict.line)
    for case in run.cases:
        suite.extend(_tests_of(case))
    errors = list(verdict.errors)
    if run.ended is None:
        errors.append("The run was cut short, so it may lack checks.")
    if not (verdict.green or errors or any(state in RED for state in verdict.counts)):
        errors.append(verdict.headline)
    if errors:
        suite.append(_test("npu-matrix", "run", "error", "\n".join(errors)))
    suite.set("tests", str(len(suite.findall("testcase"))))
    suite.set("time", f"{(run.ended or run.started) - run.started:.1f}")
    for count, tag in _COUNTS.items():
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    write_atomically(path, _NOT_XML.sub("\ufffd", tostring(root, encoding="unicode")))


def _tests_of(case: CaseResult) -> Iterator[Element]:
    for check in case.checks:
        state = check_state(check)
        text = f"{check.message}\n\nReproduce: {case.reproduce}"
        if state == "waived":
            text = f"Waived: {check.waiver}\n{text}"
        yield _test(case.id, f"{check.name}[{case.id}]", _TAGS[state], text, check.seconds)
    verdict = case_verdict(case)
    if verdict.red and not any(check_state(check) in RED for check in case.checks):
        yield _test(case.id, f"case[{case.id}]", "error", "The case did not finish.")
    elif verdict.not_judged and not verdict.red:
        text = f"Not judged in full: {'; '.join(verdict.not_judged)}"
        yield _test(case.id, f"case[{case.id}]", "skipped", text)


def _test(group: str, name: str, tag: str, text: str, seconds: float = 0.0) -> Element:
    element = Element("testcase", classname=group, name=name, time=f"{seconds:.2f}")
    if tag:
        SubElement(element, tag, message=text.partition("\n")[0]).text = text
    return element
