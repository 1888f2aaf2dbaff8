"""Renders merged runs as a page with its logs, and as a Markdown summary."""

import base64
import functools
import hashlib
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from harness.errors import counted
from harness.files import write_atomically
from harness.results import drift
from harness.results.changes import changes
from harness.results.coverage import coverage
from harness.results.failures import failures
from harness.results.figures import score_rows, speed_figures, speed_tables
from harness.results.history import History
from harness.results.logs import Logs
from harness.results.merged import Entry, Merged, grouped
from harness.results.trends import find_trends, runs_needed
from harness.results.verdict import EMULATED_WARNING, STATES

PAGE = "index.html"
SUMMARY = "summary.md"

_SLOWEST_SHOWN = 5

# As in "(EngineCore pid=7) ERROR 01-04 13:00:00 [core.py:12] ".
_LOG_PREFIX = re.compile(r"(\(\S+ pid=\d+\) )*([A-Z]{4,8} \d\d-\d\d [\d:.]+ \[\S+:\d+\] )?")


@dataclass(frozen=True)
class Timeline:
    """Which case of one shard held which card, and when."""

    name: str
    started: float
    seconds: float
    lanes: dict[int, list[Entry]]  # by card
    cards: int | None  # that the run could use, if its record says

    @property
    def idle_cards(self) -> int:
        return max(0, (self.cards or 0) - len(self.lanes))

    @property
    def busy(self) -> float:
        """Return the share of all its cards' time that cases held."""
        held = sum(entry.seconds for entries in self.lanes.values() for entry in entries)
        return held / self.seconds / (len(self.lanes) + self.idle_cards)


def _timelines(timed: Sequence[Entry]) -> list[Timeline]:
    found = []
    for entries in grouped(timed, lambda entry: id(entry.shard)).values():
        name, run, _ = entries[0].shard
        lanes = defaultdict(list)
        for entry in entries:
            for card in entry.case.cards:
                lanes[card].append(entry)
        ended = max(run.started + 1, run.ended or 0, *(entry.case.ended or 0 for entry in entries))
        found.append(Timeline(name, run.started, ended - run.started, dict(sorted(lanes.items())), run.cards))
    return sorted(found, key=lambda timeline: timeline.name)


def _filters(history: History) -> dict[str, dict[str, list[Entry]]]:
    """Return the cases that have each value, by the name of what they can be filtered by."""
    entries = history.now.entries
    by_state = grouped(entries, lambda entry: entry.state)
    outcomes: dict[str, list[Entry]] = {state: by_state[state] for state in STATES if state in by_state}
    if flaky := history.flaky():
        outcomes["flaky"] = [case.now for case in flaky]
    if new := [entry for entry in entries if history.cases[entry].newly_red]:
        outcomes["newly red"] = new
    filters: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    filters["an outcome"] = outcomes  # no axis has a space in its name
    for entry in entries:
        filters["a chip"][entry.target].append(entry)
        filters["a matrix"][entry.case.matrix].append(entry)
        for axis, label in entry.case.axes.items():
            filters[axis][str(label)].append(entry)
    return {name: values for name, values in filters.items() if len(values) > 1}


def _gaps(merged: Merged) -> dict[str, dict[str, list[Entry]]]:
    """Return the cases that lack a proof of an axis value, and those that a check was left out of."""
    unproven, left_out = defaultdict(list), defaultdict(list)
    for entry in merged.entries:
        for value in entry.case.unproven:
            unproven[value].append(entry)
        for name, reason in entry.case.left_out.items():
            left_out[f"{name} {reason}"].append(entry)
    return {"unproven": unproven, "checks_left_out": left_out}


def write_report(history: History, folder: Path, notices: Sequence[str] = (), link: str = "") -> None:
    """Write the page, its logs and the summary. `link` is where the summary's reader finds the page."""
    merged = history.now
    timed = [entry for entry in merged.entries if entry.seconds and entry.case.cards]
    trends = find_trends(history)
    left_out = {}
    for target, runs in merged.targets.items():
        for run in runs:
            for omission in run.left_out:
                left_out[target, omission.reason] = omission.count
    script = files("harness.results").joinpath("templates/report.js").read_text(encoding="utf-8")
    context = {
        "merged": merged,
        "verdict": merged.verdict,
        "emulated_warning": EMULATED_WARNING,
        "notices": [*notices, *merged.notices()],
        "failures": failures(merged),
        "logs": Logs(merged, folder / PAGE),
        "history": history,
        "changes": changes(history) if history.earlier else None,
        "trends": trends,
        "drifts": [trend for trend in trends if trend.drifts],
        "runs_needed": runs_needed(trends),
        "false_alarms": drift.FALSE_ALARMS,
        "coverage": coverage(merged),
        "left_out": left_out,
        **_gaps(merged),
        "scores": score_rows(history),
        "speeds": speed_figures(merged),
        "speed_tables": speed_tables(merged),
        "timelines": _timelines(timed),
        "slowest": sorted(timed, key=lambda entry: -entry.seconds)[:_SLOWEST_SHOWN],
        "card_seconds": sum(entry.seconds * len(entry.case.cards) for entry in merged.entries),
        "filters": _filters(history),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "link": link,
    }
    write_atomically(folder / PAGE, _environment(autoescape=True).get_template("report.html").render(context))
    summary = _environment(finalize=_as_markdown_text).get_template(SUMMARY)
    write_atomically(folder / SUMMARY, summary.render(context))


class _Markdown(str):
    """Text that needs no more escaping."""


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
    environment.filters |= {
        "duration": _duration,
        "when": _when,
        "plural": counted,
        "fenced": _fenced,
        "markdown": _Markdown,
        "split_prefix": _split_prefix,
    }
    return environment


def _duration(seconds: float) -> str:
    size, unit = (1, "s") if seconds < 120 else (60, "min") if seconds < 7200 else (3600, "h")
    amount = seconds / size
    return f"{amount:,.{int(amount < 10)}f} {unit}"


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def _split_prefix(line: str) -> tuple[str, str]:
    """Return the process and time that vLLM puts before a line of its log, and the rest."""
    match = _LOG_PREFIX.match(line)
    end = match.end() if match else 0
    return line[:end], line[end:]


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
