"""Time to a verdict on headline.yaml, the usual way and ours, in one go: python -m benchmarks.headline

The usual way is, for each case, a cold `vllm serve` polled each second, and then the stock `lm_eval`
command on the whole task. It gets the same server command and concurrency as ours, and its server is
killed at no cost. One untimed case first fills the caches that either way keeps between runs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

from benchmarks.stock import stock_command
from harness.engines.detect import open_engine
from harness.files import SHIPPED
from harness.matrix.case import Case
from harness.matrix.loading import read_matrix
from harness.planning.planner import Planner
from harness.platforms.platform import Options
from harness.results.record import load_run
from harness.services.client import Client
from harness.services.starter import Starter

MATRIX = Path(__file__).with_suffix(".yaml")
DEADLINE_SECONDS = 3600
OUR_WAYS = {"ours": (), "ours --cold": ("--cold",)}


def usual_way(starter: Starter, cases: list[Case], folder: Path) -> float:
    phases: Counter[str] = Counter()
    scores = []
    began = time.monotonic()
    for case in cases:
        (task,), output = case.model.tasks, folder / case.id
        launched = time.monotonic()
        server = starter.spawn(case, starter.site(case, tuple(range(case.cards)), print), (), output)
        try:
            while Client(server.site.port).peek("/health", timeout=1) is None:
                server.raise_if_gone()
                time.sleep(1)
            ready = time.monotonic()
            command = stock_command(task, server, output)
            subprocess.run(command, check=True, capture_output=True, timeout=DEADLINE_SECONDS)
            phases.update({"launch": ready - launched, "lm_eval": time.monotonic() - ready})
        finally:
            server.stop()
        results = json.loads(next(output.rglob("results_*.json")).read_bytes())["results"][task.name]
        scores += [f"{value:.3f}" for name, value in results.items() if name.startswith("exact_match,")]
    seconds = time.monotonic() - began
    print(f"usual: {seconds:.0f} s ({_split(phases)}); scores {', '.join(scores)}", flush=True)
    return seconds


def our_way(name: str, folder: Path) -> float:
    began = time.monotonic()
    _pytest(folder, *OUR_WAYS[name])
    seconds = time.monotonic() - began
    cases = load_run(folder).cases
    phases: Counter[str] = Counter()
    for case in cases:
        phases.update({phase: case.phases[phase] for phase in ("launch", "stop")})
        for check in case.checks:
            kind = {"test_accuracy": "accuracy", "test_waking": "sleep"}.get(check.name, "other checks")
            phases.update({kind: check.seconds})
    gates = [
        score
        for case in cases
        for check in case.checks
        if check.name == "test_accuracy"
        for score in check.scores
    ]
    used = sum(score.items_used for score in gates)
    flipped = sum(score.lost + score.gained for score in gates) / used
    print(
        f"{name}: {seconds:.0f} s (summed over cases that overlap: {_split(phases)}); "
        f"{fmean(score.items_used for score in gates):.0f} of {gates[0].items_total} items used, "
        f"{flipped:.1%} of them flipped",
        flush=True,
    )
    return seconds


def _pytest(folder: Path, *options: str) -> None:
    command = [sys.executable, "-m", "pytest", f"--matrix={MATRIX}", f"--results={folder}", *options]
    done = subprocess.run(command, cwd=SHIPPED, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def _split(phases: Counter[str]) -> str:
    return ", ".join(f"{phase} {seconds:.0f}" for phase, seconds in phases.items())


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    engine = open_engine(Options("cpu", cold=True))
    cases = Planner([read_matrix(MATRIX)], engine, None).plan("pr").cases
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _pytest(folder / "warm-up", f"--case={cases[-2].id}")
        ours = {way: our_way(way, folder / way) for way in OUR_WAYS}
        usual = usual_way(Starter(engine), cases, folder / "usual")
    for way, seconds in ours.items():
        print(f"{way}: {usual / seconds:.2f} times sooner")


if __name__ == "__main__":
    main()
