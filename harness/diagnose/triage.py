"""Picks the line of a log that explains a failure: seldom the last error, or the loudest."""

import codecs
import contextlib
import gzip
import io
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from pydantic import BaseModel

from harness.diagnose.signatures import CHATTER, EXCEPTION, SIGNATURES, Kind, Role, Signature
from harness.errors import HarnessError
from harness.secrets import scrub
from harness.terminal import without_colour

_BLOCK_BYTES = 1 << 18
_LINE_BYTES = 2000  # of a longer line, this much is read
_TRACEBACK_BYTES = 4000  # how far above a line its signature's `below` may stand
_REPORT_LINES = 30  # how far the details of one error report may trail its first line
_LINES_BEFORE, _LINES_AFTER = 8, 4

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = (b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # zip, bzip2, xz, zstd

# torchcodec quotes an exception for each FFmpeg that it tried. vLLM then carries on without it.
_QUOTED_ERRORS = re.compile(rb"\[start of (libtorchcodec loading traceback)\].*?\[end of \1\]", re.DOTALL)
_PARTICULARS = re.compile(r"0x[0-9a-f]+|(?<![\w.])\d[\d.]*|(?<!\w)/[\w./-]+")


class Cause(BaseModel):
    """Why an engine failed."""

    kind: Kind
    title: str  # the same for failures with the same cause
    remedy: str
    line: int | None = None  # in the log, from 1
    text: str = ""  # that line
    context: list[str] = []  # the lines around it


class _Hit(NamedTuple):
    signature: Signature
    mark: int  # an index into the signature's marks
    line: int
    offset: int  # of the text, in the file
    text: str


def triage(log: Path, served_from: int | None = None) -> Cause:
    """Return the cause that a log shows. It is read in blocks, so its size does not matter to memory.

    ``served_from`` is the log's size when the server last seemed well: it survived the errors before that.
    """
    try:
        with _open(log) as file:
            return _read(file, served_from)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise HarnessError(f"{log} cannot be read as a log file: {reason}.") from None


def triage_answer(text: str) -> Cause:
    """Return the cause that the text of an HTTP error shows. It has no line in the log."""
    cause = _read(io.BytesIO(text.encode(errors="replace")), served_from=0)
    return cause.model_copy(update={"line": None})


@contextlib.contextmanager
def _open(log: Path) -> Iterator[BinaryIO]:
    """Yield the log as UTF-8 that can be read twice, also from a pipe, gzip or PowerShell's UTF-16."""
    with contextlib.ExitStack() as stack:
        file: BinaryIO = stack.enter_context(log.open("rb"))
        if not file.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        if _begins_with(file, _GZIP):
            file = cast(BinaryIO, stack.enter_context(gzip.open(file)))
        if _begins_with(file, *_OTHER_ARCHIVES):
            raise HarnessError(f"{log} is an archive. Unpack it first: only gzip is read as it is.")
        if _begins_with(file, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            copy = stack.enter_context(tempfile.TemporaryFile())
            for line in codecs.iterdecode(iter(lambda: file.read(_BLOCK_BYTES), b""), "utf-16", "replace"):
                copy.write(line.encode())
            copy.seek(0)
            file = copy
        yield file


def _begins_with(file: BinaryIO, *marks: bytes) -> bool:
    file.seek(0)
    head = file.read(8)
    file.seek(0)
    return head.startswith(marks)


def _read(file: BinaryIO, served_from: int | None) -> Cause:
    hit = _choose(list(_first_hits(file, served_from)))
    if hit:
        return _explain(hit, file)
    return Cause(
        kind="undetermined",
        title="The log shows no error",
        remedy="If the engine ended or hung, it was from outside or in silence: look in `dmesg`.",
        context=_lines_before(file, file.tell()),
    )


def _first_hits(file: BinaryIO, served_from: int | None) -> Iterator[_Hit]:
    """Yield the first line, if any, for each mark of each signature."""
    unseen = []
    for signature in SIGNATURES:
        if served_from is None or not signature.only_at_start:
            unseen += [(signature, mark) for mark in range(len(signature.marks))]
    lines = offset = 0
    while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
        block = _QUOTED_ERRORS.sub(_blank, block)
        for signature, mark in list(unseen):
            for start, text in _lines_with(signature.marks[mark], block):
                if offset + start < (served_from or 0) and signature.role != Role.DECISIVE:
                    continue
                above = block[max(0, start - _TRACEBACK_BYTES) : start]
                if signature.below.encode() in above and _matches(signature, signature.marks[mark], text):
                    unseen.remove((signature, mark))
                    line = lines + block.count(b"\n", 0, start) + 1
                    yield _Hit(signature, mark, line, offset + start, text)
                    break
        lines += block.count(b"\n")
        offset += len(block)


def _blank(match: re.Match[bytes]) -> bytes:
    """Return spaces in place of the text, so that offsets and line numbers stay true."""
    return re.sub(rb"[^\n]", b" ", match[0])


def _lines_with(mark: str, block: bytes) -> Iterator[tuple[int, str]]:
    needle, end = mark.encode(), 0
    while (found := block.find(needle, end)) >= 0:
        start = max(block.rfind(b"\n", 0, found) + 1, found - _LINE_BYTES // 2)
        line = block[start : start + _LINE_BYTES].partition(b"\n")[0]
        end = start + len(line)
        yield start, _decode(line)


def _matches(signature: Signature, mark: str, line: str) -> bool:
    if signature.role in (Role.CAUSE, Role.SYMPTOM) and CHATTER.search(line):
        return False
    # Six digits may as well be a process id or a count.
    if mark.isdigit() and not re.search(rf"(?i)(code|code is|result|ret|error)\W{{1,3}}{mark}\b", line):
        return False
    return bool(signature.when(line))


def _choose(hits: list[_Hit]) -> _Hit | None:
    """The earliest line of the lowest role, or a more telling one from the same error report."""
    hits.sort(key=lambda hit: (hit.line, SIGNATURES.index(hit.signature)))
    hits = [hit for hit in hits if hit.signature.kind != "infrastructure" or _came_first(hit, hits)]
    if not hits:
        return None
    first = min(hits, key=lambda hit: hit.signature.role)
    report = [
        hit
        for hit in hits
        if hit.signature.role == first.signature.role and 0 <= hit.line - first.line <= _REPORT_LINES
    ]
    if first.signature.vague:
        first = next((hit for hit in report if _is_detail(hit.signature)), first)
    return min((hit for hit in report if hit.signature is first.signature), key=lambda hit: hit.mark)


def _is_detail(signature: Signature) -> bool:
    return bool(signature.title) and not signature.vague and not signature.aftermath


def _came_first(hit: _Hit, hits: list[_Hit]) -> bool:
    """Infrastructure is retried, so a port clash in the wake of a crash or a timeout does not count."""
    earlier = (other for other in hits if other.line < hit.line and other.signature.role != Role.HINT)
    return all(
        other.signature.kind == "infrastructure"
        or (other.signature.unexplained and hit.line - other.line <= _REPORT_LINES)
        for other in earlier
    )


def _explain(hit: _Hit, file: BinaryIO) -> Cause:
    text = scrub(hit.text, os.environ)
    before = _lines_before(file, hit.offset)
    file.seek(hit.offset)
    after = _shown(file.read(_LINE_BYTES * (_LINES_AFTER + 1)))[1 : _LINES_AFTER + 1]
    return Cause(
        kind=hit.signature.kind,
        title=hit.signature.title.format(hit.signature.name(text)) or _exception_title(text),
        remedy=hit.signature.remedy,
        line=hit.line,
        text=text,
        context=[*before, text, *after],
    )


def _exception_title(line: str) -> str:
    """Without the sizes, addresses and paths in which two failures of one cause differ."""
    raised = EXCEPTION.search(line)
    return _PARTICULARS.sub("…", raised[1] if raised else line)[:120]


def _lines_before(file: BinaryIO, offset: int) -> list[str]:
    start = file.seek(max(0, offset - _LINE_BYTES * _LINES_BEFORE))
    lines = _shown(file.read(offset - start))
    return lines[1 if start else 0 :][-_LINES_BEFORE:]


def _shown(data: bytes) -> list[str]:
    lines = data.removesuffix(b"\n").split(b"\n") if data else []
    return [scrub(_decode(line), os.environ)[:_LINE_BYTES] for line in lines]


def _decode(line: bytes) -> str:
    return without_colour(line.decode(errors="replace")).rstrip()
