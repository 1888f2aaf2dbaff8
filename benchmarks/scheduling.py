"""How full real pytest keeps a stand-in host: python -m benchmarks.scheduling DURATIONS.csv

The CSV has the columns name, cards and seconds. Each figure is the time from the first lease to the
end of the last check, over the lower bound: the card-seconds spread evenly, or else the longest case.
"""

import argparse
import csv
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from harness.cards.packing import Job
from harness.testing import StandinHost

# The server starts within the replayed time, as it did within the recorded time.
SUITE = """
    import json, os, time

    def test_replay(case, server, case_run):
        leased = case_run.facts.started
        time.sleep(max(leased + float(case.env["STANDIN_REPLAY_SECONDS"]) - time.time(), 0))
        with open("spans", "a") as spans:
            print(json.dumps([leased, time.time()]), file=spans)
"""


@dataclass(frozen=True)
class Workload:
    name: str
    cards: int
    jobs: list[Job]

    @property
    def bound(self) -> float:
        spread = sum(job.width * job.seconds for job in self.jobs) / self.cards
        return max(spread, *(job.seconds for job in self.jobs))

    def scaled_to(self, bound: float) -> "Workload":
        scale = bound / self.bound
        return replace(self, jobs=[replace(job, seconds=job.seconds * scale) for job in self.jobs])

    def matrix(self) -> str:
        # Each has a seed of its own, since cases with the same launch would run once.
        replays = {
            job.name: {"env": {"STANDIN_REPLAY_SECONDS": f"{job.seconds:.3f}"}, "serve": {"seed": seed}}
            for seed, job in enumerate(self.jobs)
        }
        cases = [{"model": "toy", "parallel": f"tp{job.width}", "replay": job.name} for job in self.jobs]
        axes = {"model": ["toy"], "parallel": ["tp1"], "replay": replays}
        return f"axes: {json.dumps(axes)}\ncover: none\ninclude: {json.dumps(cases)}"


def workloads(durations: Path, seed: int) -> list[Workload]:
    with durations.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    recorded = [Job(f"job{n}", int(row["cards"]), float(row["seconds"])) for n, row in enumerate(rows)]
    dice = random.Random(seed)

    def mix() -> list[Job]:
        widths = (1, 1, 2, 2, 2, 4, 4, 8)
        return [Job(job.name, dice.choice(widths), dice.choice(recorded).seconds) for job in recorded]

    return [
        *(Workload(durations.name, cards, recorded) for cards in (8, 16)),
        *(Workload("random mix", cards, mix()) for cards in (8, 16)),
    ]


def ratio(host: StandinHost, workload: Workload, *options: str) -> float:
    began = time.time()
    run = host.pytest(workload.matrix(), *options, suite=SUITE, timeout=20 * workload.bound + 120)
    assert run.exit_code == 0, run.output
    file = host.project / "spans"
    starts, ends = zip(*map(json.loads, file.read_text().splitlines()), strict=True)
    file.unlink()
    assert len(starts) == len(workload.jobs)
    result = float(max(ends) - min(starts)) / workload.bound
    start_up = min(starts) - began
    print(f"{workload.name}, {workload.cards} {options}: {result:.3f} after {start_up:.1f} s to start")
    return result


def side_by_side(workload: Workload) -> tuple[float, float, float]:
    """With the durations that a first run recorded; that first run; and xdist with our locks alone."""
    loadgroup = ("-p", "no:harness.plugin.internals", "--dist=loadgroup", f"-n{workload.cards // 2}")
    with tempfile.TemporaryDirectory() as folder:
        host = StandinHost(Path(folder), workload.cards)
        unrecorded = ratio(host, workload)
        return ratio(host, workload), unrecorded, ratio(host, workload, *loadgroup)


def one_at_a_time(workload: Workload) -> float:
    """Scaled to last three times the lower bound."""
    shorter = workload.scaled_to(3 * workload.bound**2 / sum(job.seconds for job in workload.jobs))
    with tempfile.TemporaryDirectory() as folder:
        return ratio(StandinHost(Path(folder), workload.cards), shorter, "-n0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("durations", type=Path)
    parser.add_argument("--bound", type=float, default=100, help="the lower bound, in seconds, to scale to")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    mixes = [workload.scaled_to(given.bound) for workload in workloads(given.durations, given.seed)]
    # Serial runs start no workers and mostly sleep, so they overlap. The others have the machine alone.
    with ThreadPoolExecutor(len(mixes)) as pool:
        serial = list(pool.map(one_at_a_time, mixes))
    rows = [(*side_by_side(workload), alone) for workload, alone in zip(mixes, serial, strict=True)]
    print(
        "| Workload | Cards | Recorded durations | None recorded | `--dist loadgroup` with locks | Serial |"
    )
    print("|---|---|---|---|---|---|")
    for workload, row in zip(mixes, rows, strict=True):
        print(f"| {workload.name} | {workload.cards} | {' | '.join(f'{value:.3f}' for value in row)} |")


if __name__ == "__main__":
    main()
