"""Copies the logs of the cases that went wrong into the report's folder, as pages."""

import html
import os
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from harness.diagnose.triage import Cause
from harness.results.merged import Entry, Merged
from harness.results.record import case_folder
from harness.secrets import hide, secret_pattern
from harness.terminal import printable, without_colour

FOLDER = "logs"

_CASE_FILES = ("*.log", "stacks.txt", "command.json")
_OUR_PAGE = re.compile(r"[cr]\d+-\d+-.*\.html")
_BLOCK_BYTES = 1 << 16
_TAIL_LINES = 6
_SHOWN_CHARACTERS = 500  # of a line, in the report's own page

# The browser lays out only the blocks on screen, so a long log opens quickly.
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; }}
body {{ margin: 0; font: 12.5px/1.5 ui-monospace, "DejaVu Sans Mono", monospace; overflow-wrap: anywhere; }}
header {{ position: sticky; top: 0; z-index: 1; padding: 8px 12px; background: Canvas;
  border-bottom: 1px solid #8886; }}
pre {{ margin: 0 12px; font: inherit; white-space: pre-wrap; content-visibility: auto;
  contain-intrinsic-height: auto 9000px; }}
mark {{ color: inherit; background: #f004; font-weight: bold; scroll-margin-top: 60vh; }}
</style>
<header><a href="../{back}">← Report</a> · {title} · <a href="#end">End</a></header>
"""


@dataclass(frozen=True)
class LogPage:
    """One file of a case or a run, as the report holds it."""

    name: str
    href: str  # from the report's page; it leads to the cause, or else to the end
    cause_line: int | None
    tail: list[str]


class Logs:
    """Writes the pages, and knows those of each case. A case's first page is the one to read first."""

    def __init__(self, merged: Merged, report: Path) -> None:
        self._report = report
        self._secrets = secret_pattern(os.environ)
        for old in (report.parent / FOLDER).glob("*.html"):
            if _OUR_PAGE.fullmatch(old.name):
                old.unlink()
        self.of_case: dict[Entry, list[LogPage]] = {}
        self.of_errors: list[LogPage] = []  # of the runs that had an error outside any case
        for number, shard in enumerate(merged.shards):
            wanted = [entry for entry in merged.entries if entry.shard is shard and _needs_logs(entry)]
            if not shard.folder or not (wanted or shard.run.errors):
                continue
            of_run = []
            for index, file in enumerate(_inside(shard.folder, shard.folder.glob("*.log"))):
                of_run.append(self._write(file, file.name, f"r{number}-{index}", shard.name, None))
            if shard.run.errors:
                self.of_errors += of_run
            for entry in wanted:
                self.of_case[entry] = self._write_case(entry, shard.folder) + of_run

    def _write_case(self, entry: Entry, run_folder: Path) -> list[LogPage]:
        folder = case_folder(run_folder, entry.case.id)
        found = [run_folder / entry.case.log] if entry.case.log else []
        for pattern in _CASE_FILES:
            found += sorted(folder.rglob(pattern))
        pages = []
        for index, file in enumerate(_inside(run_folder, found)):
            name = os.path.relpath(file, folder)
            pages.append(self._write(file, name, f"{entry.anchor}-{index}", entry.case.id, entry.case.cause))
        # Of a case's several servers, any may be the one that died.
        return sorted(pages, key=lambda page: page.cause_line is None)

    def _write(self, source: Path, name: str, key: str, owner: str, cause: Cause | None) -> LogPage:
        href = f"{FOLDER}/{key}-{re.sub(r'[^A-Za-z0-9.]', '-', name)[-80:]}.html"
        path = self._report.parent / href
        path.parent.mkdir(parents=True, exist_ok=True)
        back = f"{self._report.name}#{key.partition('-')[0]}"
        tail: deque[str] = deque(maxlen=_TAIL_LINES)
        cause_line = None
        lines_before = 0
        with source.open("rb") as log, path.open("w", encoding="utf-8", errors="replace") as page:
            page.write(_HEAD.format(title=html.escape(f"{name} of {owner}"), back=back))
            while block := log.read(_BLOCK_BYTES) + log.readline(_BLOCK_BYTES):
                text = hide(self._secrets, without_colour(block.decode(errors="replace")))
                lines = text.removesuffix("\n").split("\n")
                markup = html.escape(text, quote=False).split("\n")
                if cause and cause.line and 0 < cause.line - lines_before <= len(lines):
                    index = cause.line - lines_before - 1
                    if cause.text in printable(lines[index]):
                        cause_line = cause.line
                        markup[index] = f'<mark id="cause">{markup[index]}</mark>'
                page.write("<pre>\n" + "\n".join(markup) + "</pre>")
                tail.extend(line for line in lines if not line.rstrip().endswith('" 200 OK'))
                lines_before += block.count(b"\n")
            page.write('<div id="end"></div>\n')
        place = "#cause" if cause_line else "#end"
        shown = [printable(line[:_SHOWN_CHARACTERS].rstrip()) for line in tail]
        return LogPage(name, href + place, cause_line, shown)


def _needs_logs(entry: Entry) -> bool:
    return entry.red or entry.state == "waived" or bool(entry.case.retried_after)


def _inside(folder: Path, files: Iterable[Path]) -> list[Path]:
    """Return each readable file once. A record or a link from a pull request must not publish other files."""
    inside = []
    for file in dict.fromkeys(files):
        if file.is_file() and file.resolve().is_relative_to(folder) and os.access(file, os.R_OK):
            inside.append(file)
    return inside
