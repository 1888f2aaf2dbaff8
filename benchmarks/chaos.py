"""Kills and freezes every kind of process, two runs at a time on one host: python -m benchmarks.chaos"""

import argparse
import contextlib
import fcntl
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import chaos_suite
from benchmarks.chaos_suite import CHECKS, Fault, is_alive, journal
from harness.results.record import CaseResult, load_run
from harness.testing import StandinHost

SERVER_PHASES = ("starting", "checking", "stopping")
PHASES = ("collecting", "leased", *SERVER_PHASES)
BLOWS = ("SIGKILL", "SIGSTOP")


def _every(victims: Iterable[str], signals: Iterable[str], phases: Iterable[str]) -> list[Fault]:
    return list(itertools.starmap(Fault, itertools.product(victims, signals, phases)))


SURVIVABLE = [
    *_every(["server", "engine worker"], BLOWS, SERVER_PHASES),
    *_every(["supervisor"], ["SIGKILL"], SERVER_PHASES),
    *_every(["xdist worker"], BLOWS, PHASES),
    *_every(["controller"], ["SIGSTOP"], PHASES),  # and resumed a moment later
]
FATAL = _every(["controller"], ["SIGKILL", "SIGTERM", "SIGINT"], PHASES)


class Chaos:
    def __init__(self, folder: Path, *, real: bool) -> None:
        self.folder, self.real = folder, real
        self._numbers = itertools.count()
        (folder / "journal").touch()
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        self.matrices = folder
        if not real:
            host = StandinHost(folder / "host")
            self.env |= host.env
            self.matrices = host.project / "matrices"
        self.env |= {"NPU_MATRIX_LOCKS": str(folder / "locks"), "TMPDIR": str(folder)}
        self.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # other plugins would slow every worker's start

    def run_all(self, plans: Iterable[list[Fault]]) -> list[str]:
        """Gives all that went wrong."""
        with ThreadPoolExecutor(2) as pool:
            problems = [problem for found in pool.map(self._run, plans) for problem in found]
        return problems + list(self._leftovers())

    def struck(self) -> list[Fault]:
        return [Fault(*entry["fault"]) for entry in journal(self.folder, "fault")]

    def _run(self, faults: list[Fault]) -> list[str]:
        run = self.folder / f"run{next(self._numbers)}"
        run.mkdir()
        (run / "faults.json").write_text(json.dumps(faults))
        matrix = self.matrices / f"{run.name}.yaml"
        matrix.write_text(json.dumps(self._matrix(len(faults) + 1)))
        plugins = ["-pxdist", "-pharness.plugin", f"-p{chaos_suite.__name__}", "-pno:cacheprovider"]
        command = [sys.executable, "-m", "pytest", *plugins, chaos_suite.__file__, f"--matrix={matrix}"]
        command += [f"--results={run}", f"--backend={'cpu' if self.real else 'ascend'}", "-n3"]
        with (run / "output").open("w") as output:
            env = self.env | {"CHAOS_RUN": str(run)}
            controller = psutil.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)
        deadline = time.monotonic() + 400
        while controller.poll() is None:
            if time.monotonic() > deadline:
                controller.kill()
                return [f"{run.name} hung"]
            if controller.status() == psutil.STATUS_STOPPED:
                time.sleep(2)
                controller.resume()
            time.sleep(0.1)
        return [f"{run.name}: {problem}" for problem in self._audit(run, controller.returncode)]

    def _matrix(self, cases: int) -> dict[str, object]:
        """A case for each fault, and one with none."""
        model, widths = ("tiny-qwen", [2]) if self.real else ("toy", [2, 1, 4, 2, 8, 1, 4])
        values = {f"f{n}": {"serve": {"seed": n}} for n in range(cases)}
        points = zip(values, itertools.cycle(widths))
        return {
            "backend": "cpu" if self.real else "ascend",
            "axes": {"model": [model], "parallel": ["tp1"], "graph": ["eager"], "fault": values},
            "cover": "none",
            "include": [
                {"model": model, "parallel": f"tp{w}", "graph": "eager", "fault": f} for f, w in points
            ],
        }

    def _audit(self, run: Path, exit_code: int) -> Iterator[str]:
        def noted(kind: str) -> list[dict[str, str]]:
            return [entry for entry in journal(self.folder, kind) if entry["run"] == run.name]

        cases = load_run(run).cases
        outcomes = {f"{check.name}[{case.id}]": check.outcome for case in cases for check in case.checks}
        answered = {entry["test"] for entry in noted("answered")}
        yield from (f"lost {entry['test']}" for entry in noted("reported") if entry["test"] not in outcomes)
        yield from (f"false pass of {t}" for t in outcomes if outcomes[t] == "passed" and t not in answered)
        yield from (f"{entry['case']} shared a card with pid {entry['pid']}" for entry in noted("shared"))
        faults = {entry["case"]: Fault(*entry["fault"]) for entry in noted("fault")}
        ended = any(Fault(*entry["fault"]) in FATAL for entry in noted("fault"))
        if (exit_code == 0) != all(case.outcome == "passed" for case in cases) and not (ended and exit_code):
            yield f"exit code {exit_code} does not agree with the record"
        for case in cases:
            if problem := _misjudged(case, faults.get(case.id), ended):
                yield f"{case.id} {problem} ({faults.get(case.id)})"

    def _leftovers(self) -> Iterator[str]:
        survivors = psutil.wait_procs(self._processes(), timeout=15)[1]
        for path in (self.folder / "locks").iterdir():
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield f"{path.name} is still held"
        yield from (f"{path.name} was left behind" for path in self.folder.glob("npu-matrix-*"))
        for process in filter(is_alive, survivors):
            yield f"{process} survived"
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _processes(self) -> list[psutil.Process]:
        """By their environment, or by the journal, since vLLM's process titles overwrite the environment."""
        noted = {tuple(pair) for entry in journal(self.folder, "server") for pair in entry["processes"]}
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                ours = process.environ().get("CHAOS_RUN", "").startswith(f"{self.folder}/")
                if ours or (process.pid, process.create_time()) in noted:
                    found.append(process)
        return found


def _misjudged(case: CaseResult, fault: Fault | None, run_ended_early: bool) -> str | None:
    passed = sum(check.outcome == "passed" for check in case.checks)
    fatal_to_server = fault and fault.victim != "controller" and fault.phase != "stopping"
    if case.outcome == "passed" and (passed < len(CHECKS) or fatal_to_server):
        return "passed falsely"
    if run_ended_early:
        return None
    if len(case.checks) < len(CHECKS):
        return "has checks with no result"
    if (not fault or fault.victim == "controller") and passed < len(CHECKS):
        return "suffered from a fault that was not its own"
    if fault and fault.victim == "xdist worker" and passed != len(CHECKS) - 1:
        return "did not lose exactly one check"
    return None


def random_plans(seed: int, faults: int) -> list[list[Fault]]:
    """Long runs share out the survivable faults. Short ones, each with a fatal fault, run beside them."""
    dice = random.Random(seed)
    rounds = -(-faults // len(SURVIVABLE))
    deck = [fault for _ in range(rounds) for fault in dice.sample(SURVIVABLE, len(SURVIVABLE))]
    plans = [deck[start : start + 15] for start in range(0, len(deck), 15)]
    plans += [[*dice.sample(SURVIVABLE, 3), fatal] for fatal in FATAL]
    return dice.sample(plans, len(plans))


def one_of_each(*signals: str) -> list[list[Fault]]:
    """Each kind of process gets each of the signals that applies to it, in the middle of a check."""
    survivable, fatal = (
        [fault for fault in faults if fault.phase == "checking" and fault.signal in signals]
        for faults in (SURVIVABLE, FATAL)
    )
    return [survivable, *([fault] for fault in fatal)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="at least this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--real", action="store_true", help="each fault once, on real vLLM on the CPU")
    parser.add_argument(
        "--only", choices=[*BLOWS, "SIGTERM"], help="this signal, once to each kind of process"
    )
    parser.add_argument("--folder", type=Path, help="an empty folder with a short path, for the runs")
    given = parser.parse_args()
    chaos = Chaos(given.folder or Path(tempfile.mkdtemp(prefix="chaos")), real=given.real)
    if given.only:
        plans = one_of_each(given.only)
    elif given.real:
        plans = one_of_each(*BLOWS, "SIGTERM")
    else:
        plans = random_plans(given.seed, given.faults)
    problems = chaos.run_all(plans)
    struck = chaos.struck()
    if given.only and sorted(struck) != sorted(fault for plan in plans for fault in plan):
        problems.append("The faults that struck are not those that were planned.")
    for (victim, signal), count in sorted(Counter(fault[:2] for fault in struck).items()):
        print(f"{count:4} {signal:8} {victim}")
    print(f"{len(struck)} faults of {len(set(struck))} kinds in {len(plans)} runs; see {chaos.folder}")
    print(*problems or ["No survivor, stuck lease, shared card, lost result or false pass."], sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
