"""Time to a verdict on headline.yaml, the usual way and ours, in one go: python -m benchmarks.headline

The usual way is, for each case, a plain `vllm serve` polled each second, and then the stock `lm_eval`
command on the whole task. It gets the same server options and concurrency as ours, and its server is
killed at no cost. One untimed case first records the baseline, and fills the caches that either way keeps.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from benchmarks.stock import stock_command
from harness.accuracy.baselines import Metric, read_baseline
from harness.accuracy.gate import shuffled
from harness.engines.detect import open_engine
from harness.files import SHIPPED
from harness.matrix.case import Case
from harness.matrix.loading import read_matrix
from harness.planning.planner import Planner
from harness.platforms.platform import Options
from harness.results.accept import propose
from harness.results.record import load_run
from harness.services.client import Client
from harness.services.starter import LAUNCHER_MODULES, Starter

MATRIX = Path(__file__).with_suffix(".yaml")
DEADLINE_SECONDS = 3600
ITEMS_PER_FLIP = 25
_PHASES = {"test_accuracy": "task", "test_waking": "sleep checks"}


@dataclass(frozen=True)
class Cost:
    seconds: float
    card_seconds: float


def usual_way(starter: Starter, cases: list[Case], folder: Path) -> Cost:
    phases: Counter[str] = Counter()
    scores = []
    card_seconds = 0.0
    began = time.monotonic()
    for case in cases:
        (task,), output = case.model.tasks, folder / case.id
        launched = time.monotonic()
        with patch.dict(LAUNCHER_MODULES, serve="vllm.entrypoints.cli.main"):
            server = starter.spawn(case, starter.site(case, tuple(range(case.cards)), print), (), output)
        try:
            while Client(server.site.port).peek("/health", timeout=1) is None:
                server.raise_if_gone()
                time.sleep(1)
            ready = time.monotonic()
            command = stock_command(task, server, output)
            subprocess.run(command, check=True, capture_output=True, timeout=DEADLINE_SECONDS)
            phases.update({"launch": ready - launched, "task": time.monotonic() - ready})
            card_seconds += case.cards * (time.monotonic() - launched)
        finally:
            server.stop()
        results = json.loads(next(output.rglob("results_*.json")).read_bytes())["results"][task.name]
        scores += [f"{value:.3f}" for name, value in results.items() if name.startswith("exact_match,")]
    cost = Cost(time.monotonic() - began, card_seconds)
    _show("usual", cost, phases, f"scores {', '.join(scores)}")
    return cost


def our_way(name: str, folder: Path, *options: str) -> Cost:
    began = time.monotonic()
    _pytest(folder, *options)
    seconds = time.monotonic() - began
    cases = load_run(folder).cases
    phases: Counter[str] = Counter()
    scores = []
    for case in cases:
        phases.update({"launch": case.phases["launch"]})
        for check in case.checks:
            phases.update({_PHASES.get(check.name, "other checks"): check.seconds})
            scores += [score for score in check.scores if score.against == "baseline"]
    used = [score.items_used for score in scores]
    flipped = sum(score.lost + score.gained for score in scores) / sum(used)
    cost = Cost(seconds, sum(len(case.cards) * case.seconds for case in cases))
    _show(name, cost, phases, f"{fmean(used):.0f} items used, {flipped:.1%} of them flipped")
    return cost


def record_baseline(case: Case, results: Path, baselines: Path) -> Path:
    """Record on this host, since another processor rounds differently, and so flips items."""
    _pytest(results, f"--case={case.id}", "--record")
    [file] = propose(load_run(results), results, baselines).write(allow_lower=True)
    return file


def write_flipped(file: Path, baselines: Path) -> None:
    """Copy a baseline with 4% of its items changed: evenly spread, and a loss and a gain in turn."""
    baseline = read_baseline(file)
    [(name, metric)] = baseline.metrics.items()
    items = list(metric.items or [])
    flips = 0
    for position, index in enumerate(shuffled(len(items))):
        is_due = position >= ITEMS_PER_FLIP * (flips + 0.5)
        if is_due and items[index] == flips % 2:
            items[index] = 1 - flips % 2
            flips += 1
    changed = baseline.model_copy(update={"metrics": {name: Metric.from_items(items, None)}})
    changed.save(baselines / baseline.key.path)


def _pytest(folder: Path, *options: str) -> None:
    command = [sys.executable, "-m", "pytest", f"--matrix={MATRIX}", f"--results={folder}", *options]
    done = subprocess.run(command, cwd=SHIPPED, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def _show(name: str, cost: Cost, phases: Counter[str], more: str) -> None:
    split = ", ".join(f"{phase} {seconds:.0f}" for phase, seconds in phases.items())
    print(f"{name}: {cost.seconds:.0f} s, {cost.card_seconds:.0f} card-seconds ({split}); {more}", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    engine = open_engine(Options("cpu", cold=True))
    cases = Planner([read_matrix(MATRIX)], engine, None).plan("pr").cases
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        same, flipped = folder / "same", folder / "flipped"
        write_flipped(record_baseline(cases[-2], folder / "recording", same), flipped)
        ways = {
            "ours": [f"--baselines={same}"],
            "ours with flips": [f"--baselines={flipped}"],
            "ours --cold": [f"--baselines={same}", "--cold"],
            "ours --cold with flips": [f"--baselines={flipped}", "--cold"],
        }
        ours = {way: our_way(way, folder / way, *options) for way, options in ways.items()}
        usual = usual_way(Starter(engine), cases, folder / "usual")
    for way, cost in ours.items():
        sooner, cheaper = usual.seconds / cost.seconds, usual.card_seconds / cost.card_seconds
        print(f"{way}: {sooner:.2f} times sooner, on {cheaper:.2f} times fewer card-seconds")


if __name__ == "__main__":
    main()
