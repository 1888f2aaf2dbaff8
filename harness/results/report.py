"""Renders merged runs as one self-contained page, and as a Markdown summary."""

import functools
import re
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import jinja2

from harness.accuracy.score import Score
from harness.errors import counted
from harness.files import write_atomically
from harness.results.changes import changes
from harness.results.coverage import coverage
from harness.results.failures import failures
from harness.results.merged import Entry, Merged, grouped
from harness.results.verdict import EMULATED_WARNING


@dataclass(frozen=True)
class Bar:
    entry: Entry
    card: int
    start: float  # seconds into the run
    seconds: float


@dataclass(frozen=True)
class Timeline:
    name: str
    seconds: float
    lanes: dict[int, list[Bar]]  # by card

    @property
    def card_seconds(self) -> float:
        return sum(bar.seconds for bars in self.lanes.values() for bar in bars)


def timelines(merged: Merged) -> list[Timeline]:
    """One for each run that held a card."""
    found = []
    for entries in grouped(merged.entries, lambda entry: id(entry.run)).values():
        run = entries[0].run
        bars = [
            Bar(entry, card, entry.case.started - run.started, entry.case.ended - entry.case.started)
            for entry in entries
            if entry.case.started and entry.case.ended
            for card in entry.case.cards
        ]
        if bars:
            seconds = max(1.0, (run.ended or 0) - run.started, *(bar.start + bar.seconds for bar in bars))
            lanes = grouped(sorted(bars, key=lambda bar: bar.card), lambda bar: bar.card)
            found.append(Timeline(entries[0].run_name, seconds, lanes))
    return sorted(found, key=lambda timeline: timeline.name)


PAGE = "index.html"
SUMMARY = "summary.md"


class _Markdown(str):
    """Text that needs no more escaping."""


def write_report(merged: Merged, previous: Merged | None, folder: Path) -> None:
    lines = timelines(merged)
    changed = changes(previous, merged) if previous else None
    left_out = (
        (target, left) for target, runs in merged.targets.items() for r in runs for left in r.left_out
    )
    context = {
        "merged": merged,
        "verdict": merged.verdict,
        "emulated_warning": EMULATED_WARNING,
        "started": datetime.fromtimestamp(min(run.started for _, run in merged.runs), timezone.utc),
        "tiers": sorted({run.tier for _, run in merged.runs}),
        "failures": failures(merged),
        "changes": changed,
        "newly_red": set(changed.broken if changed else ()),
        "coverage": coverage(merged),
        "left_out": [same[0] for same in grouped(left_out, lambda pair: (pair[0], pair[1].reason)).values()],
        "scores": _scores(merged),
        "timelines": lines,
        "card_seconds": sum(line.card_seconds for line in lines),
    }
    write_atomically(folder / PAGE, _environment(autoescape=True).get_template("report.html").render(context))
    summary = _environment(finalize=_as_markdown_text).get_template(SUMMARY)
    write_atomically(folder / SUMMARY, summary.render(context))


def _scores(merged: Merged) -> list[tuple[Entry, Score]]:
    """Failures first, then by the size of the drop."""
    scores = [(e, score) for e in merged.entries for check in e.case.checks for score in check.scores]
    return sorted(scores, key=lambda pair: (pair[1].passed, _gain(pair[1])))


def _gain(score: Score) -> float:
    return float("inf") if score.baseline is None else score.score - score.baseline


@functools.cache
def _environment(**options: Any) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.results"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **options,
    )
    environment.filters |= {"duration": _duration, "plural": counted, "fenced": _fenced}
    return environment


def _duration(seconds: float) -> str:
    size, unit = (1, "s") if seconds < 120 else (60, "min") if seconds < 7200 else (3600, "h")
    amount = seconds / size
    return f"{amount:,.{int(amount < 10)}f} {unit}"


def _as_markdown_text(value: object) -> str:
    """Every value in the summary passes through here, so none can become a link, a tag or a table cell."""
    if isinstance(value, _Markdown):
        return value
    line = " ".join(str(value).split())[:400]
    return re.sub(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", r"\\\g<0>", line)


def _fenced(text: str) -> _Markdown:
    text = text[:3000]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return _Markdown(f"{fence}text\n{text}\n{fence}")
