"""One live view of a run's cards and cases. On a terminal, it replaces the lines of progress."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import IO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from harness.results.record import CaseResult
from harness.results.summary import case_line

_PROGRESS = re.compile(r" INFO harness[\w.]*: (.*)")  # in debug.log, which every process of the run writes


@dataclass
class _Running:
    began: float
    doing: str


class LiveView:
    """Shows a row for each running case. A case that ends is printed above the rows, and stays."""

    def __init__(self, cases: int, cards: Mapping[str, Sequence[int]], log: Path, terminal: IO[str]) -> None:
        """`cards` gains a case's ID once the case has its lease."""
        self._cases = cases
        self._cards = cards
        self._log = log.open(errors="replace")
        self._running: dict[str, _Running] = {}
        self._ended = 0
        self._said = ""  # the last line of progress that is about no running case
        self._began = time.monotonic()
        self._live = Live(
            console=Console(file=terminal),
            get_renderable=self._render,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()

    def begin(self, case_id: str, check: str) -> None:
        self._running.setdefault(case_id, _Running(time.monotonic(), check)).doing = check

    def end(self, case: CaseResult) -> None:
        self._running.pop(case.id, None)
        self._ended += 1
        self._said = ""
        line = case_line(case)
        self._live.console.print(Text(line.text, line.colour or ""), soft_wrap=True)

    def close(self) -> None:
        self._live.stop()
        self._log.close()

    def _render(self) -> RenderableType:
        running = dict(self._running)  # this is rich's thread
        self._read_progress(running)
        table = Table(
            Column("Cards", no_wrap=True),
            Column("Case", no_wrap=True),
            Column("Time", no_wrap=True),
            Column("Now", no_wrap=True, ratio=1),
            box=None,
            expand=True,
            pad_edge=False,
        )
        for case_id, state in running.items():
            held = _span(self._cards.get(case_id, ()))
            table.add_row(held, Text(case_id), _elapsed(state.began), Text(state.doing))
        waiting = self._cases - self._ended - len(running)
        total = f"{self._ended} of {self._cases} cases done, {waiting} waiting, {_elapsed(self._began)}"
        return Group(table, Text(f"{total}  {self._said}", no_wrap=True, overflow="ellipsis"))

    def _read_progress(self, running: Mapping[str, _Running]) -> None:
        for text in _PROGRESS.findall(self._log.read()):
            case_id, _, rest = text.partition(": ")
            if case_id in running:
                running[case_id].doing = rest
            elif not text.startswith("["):  # a case's last line, which `end` has printed
                self._said = text


def _span(cards: Sequence[int]) -> str:
    if len(cards) > 1:
        return f"{cards[0]}-{cards[-1]}"
    return "".join(map(str, cards))


def _elapsed(since: float) -> str:
    return str(timedelta(seconds=round(time.monotonic() - since)))
