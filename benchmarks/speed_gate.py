"""Measures the speed gate beside vllm-ascend's rule (one run, at least 0.97 times the baseline).

python -m benchmarks.speed_gate simulate
python -m benchmarks.speed_gate real --equal 50 --ten 10 --five 10 --named 1 --answers 1 --bench-serve 1
python -m benchmarks.speed_gate table
python -m benchmarks.speed_gate checkouts
python -m benchmarks.speed_gate probe

`real` adds to a log, and skips what the log has. So repeat the command, with --within, to run it in pieces.
"""

import argparse
import json
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, median

from benchmarks.speed import real, simulation
from benchmarks.speed.emulated import compare_checkouts, time_probe
from benchmarks.speed.real import Entry
from benchmarks.speed.simulation import Host
from harness.speed.config import DEFAULT_SECONDS, DEFAULT_SLOWDOWN

# By option: the name of each trial, its fault, and the seconds of rounds that it may take.
_TRIALS: dict[str, list[tuple[str, dict[str, float], int]]] = {
    "answers": [("equal answers", {}, 0), ("one matrix 1% larger", {"weights": 0.01}, 0)],
    "bench_serve": [("vllm bench serve", {}, 0)],
    "named": [
        ("prefill steps 50% slower", {"prefill": 0.5}, 60),
        ("decode steps of 16 requests 50% slower", {"batch of 16": 0.5}, 60),
    ],
    "ten": [("10% slower", {"every request": 0.1}, 60)],
    "five": [("5% slower", {"every request": 0.05}, DEFAULT_SECONDS)],
    "equal": [("equal", {}, DEFAULT_SECONDS)],
}
_HEADER = (
    "| Builds | Runs | Failed | Passed | Too noisy | Seconds: median, most | Upstream's rule failed |\n"
    "|---|---|---|---|---|---|---|"
)
_OVERHEAD_SECONDS = 15


def _row(name: str, entries: Sequence[Entry]) -> str:
    verdicts = Counter(entry["verdict"] for entry in entries)
    cells = [name, len(entries), verdicts["failed"], verdicts["passed"], verdicts["undecided"], "", ""]
    if "seconds" in entries[0]:
        seconds = [entry["seconds"] for entry in entries]
        cells[5] = f"{median(seconds):.0f}, {max(seconds):.0f}"
    if "upstream fails" in entries[0]:
        cells[6] = sum(entry["upstream fails"] for entry in entries)
    return f"| {' | '.join(map(str, cells))} |"


def _simulate(runs: int) -> Iterator[str]:
    chance = random.Random(0)
    settings = [
        ("", Host(), DEFAULT_SLOWDOWN, DEFAULT_SECONDS, (0, 0.02, 0.05, 0.1)),
        (", --slowdown 2 --speed-seconds 30", Host(), 0.02, 30, (0, 0.02)),
        (", --slowdown 2", Host(), 0.02, DEFAULT_SECONDS, (0,)),
        (", one card 10% slower", Host(slow_card=0.1), DEFAULT_SLOWDOWN, DEFAULT_SECONDS, (0, 0.05, 0.1)),
        (", launches 1% apart", Host(launches=0.01), DEFAULT_SLOWDOWN, DEFAULT_SECONDS, (0, 0.05, 0.1)),
    ]
    for note, host, size, seconds, slowdowns in settings:
        for slowdown in slowdowns:
            entries = [simulation.side_by_side(host, slowdown, size, seconds, chance) for _ in range(runs)]
            yield _row(f"{slowdown:.0%} slower{note}", entries)
    for launches in (0.005, 0.01):
        for slowdown in (0, 0.05, 0.1):
            host = Host(launches=launches)
            entries = [simulation.in_turn(host, slowdown, DEFAULT_SLOWDOWN, chance) for _ in range(runs)]
            yield _row(f"{slowdown:.0%} slower, ABBA, launches {launches:.1%} apart", entries)


def _read(log: Path) -> list[Entry]:
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def _run_real(given: argparse.Namespace) -> None:
    """Run the trials that the log lacks, one of each kind in turn."""
    deadline = time.monotonic() + given.within
    done = Counter(entry["trial"] for entry in _read(given.log))
    given.log.parent.mkdir(parents=True, exist_ok=True)
    with real.running() as servers:
        for number in range(max(getattr(given, option) for option in _TRIALS)):
            for option, trials in _TRIALS.items():
                for name, fault, seconds in trials:
                    if option == "equal":
                        seconds = given.equal_seconds
                    fits = time.monotonic() + seconds + _OVERHEAD_SECONDS < deadline
                    if fits and done[name] <= number < getattr(given, option):
                        servers.plant(fault)
                        for entry in _run_trial(servers, option, seconds):
                            _append(given.log, {"trial": name, "budget": seconds, **entry})


def _run_trial(servers: real.Servers, option: str, seconds: int) -> list[Entry]:
    if option == "answers":
        return [servers.compare_answers()]
    if option == "bench_serve":
        return list(servers.compare_with_bench_serve())
    return [servers.compare_speed(seconds)]


def _append(log: Path, entry: Entry) -> None:
    entry["load"] = round(os.getloadavg()[0], 1)
    with log.open("a") as file:
        print(json.dumps(entry), file=file)
    print({key: value for key, value in entry.items() if key != "rounds"}, flush=True)


def _table(entries: Sequence[Entry], replays: int) -> Iterator[str]:
    by_trial: dict[str, list[Entry]] = {}
    equal_rounds = []
    for entry in entries:
        if "rounds" in entry:
            by_trial.setdefault(f"{entry['trial']}, at most {entry['budget']} s", []).append(entry)
        if entry["trial"] == "equal":
            equal_rounds += entry["rounds"]
    for name, trials in by_trial.items():
        slowdown, load = (fmean(entry[key] for entry in trials) for key in ("slowdown", "load"))
        yield _row(f"{name} (measured {slowdown:.1%}, load {load:.0f})", trials)
    chance = random.Random(0)
    for slowdown, seconds in ((0, DEFAULT_SECONDS), (0.05, DEFAULT_SECONDS), (0.1, 60)):
        if equal_rounds and replays:
            arguments = (equal_rounds, slowdown, DEFAULT_SLOWDOWN, seconds, chance)
            trials = [simulation.replay(*arguments) for _ in range(replays)]
            yield _row(
                f"Replay of {len(equal_rounds):,} rounds, {slowdown:.0%} slower, at most {seconds} s", trials
            )
    for entry in entries:
        if entry["message"] and entry["trial"] not in ("10% slower", "5% slower"):
            yield f"\n{entry['trial']} (load {entry['load']}): {entry['verdict']}. {entry['message']}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["simulate", "real", "table", "checkouts", "probe"])
    parser.add_argument("--runs", type=int, default=200, help="for each simulated or replayed row")
    parser.add_argument("--log", type=Path, default=Path("results/speed_gate.jsonl"))
    parser.add_argument("--within", type=float, default=float("inf"), help="seconds that `real` may take")
    parser.add_argument("--equal-seconds", type=int, default=DEFAULT_SECONDS, help="of rounds, for --equal")
    for option, trials in _TRIALS.items():
        names = " and ".join(trial[0] for trial in trials).replace("%", "%%")
        parser.add_argument(f"--{option.replace('_', '-')}", type=int, default=0, metavar="N", help=names)
    given = parser.parse_args()
    if given.part == "checkouts":
        return int(not compare_checkouts())
    if given.part == "probe":
        return time_probe()
    if given.part == "real":
        _run_real(given)
        return 0
    print(_HEADER)
    for line in _simulate(given.runs) if given.part == "simulate" else _table(_read(given.log), given.runs):
        print(line, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
