"""Compares equal servers of real vLLM on the CPU, and plants faults in those that stand for our build."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from harness.cards.dispatcher import Dispatcher
from harness.cards.leases import HostLock
from harness.cards.packing import Job
from harness.checks.workloads import Workloads
from harness.engines.detect import open_engine
from harness.files import write_atomically
from harness.matrix.benchmarks import Benchmark
from harness.matrix.loading import read_matrix
from harness.planning.planner import Planner
from harness.platforms.platform import Options
from harness.services.deployment import MAIN, Deployment
from harness.services.server import Server
from harness.services.starter import Starter
from harness.services.threads import in_threads
from harness.speed.against import BuildComparison, OtherBuild
from harness.speed.builds import OTHER, Builds
from harness.speed.config import DEFAULT_SLOWDOWN, SpeedConfig
from harness.speed.load import LoadGenerator, Round
from harness.speed.race import Alternation

UPSTREAM_THRESHOLD = 0.97

_MATRIX = {
    "backend": "cpu",
    "axes": {"model": "tiny-qwen", "parallel": "tp1", "graph": "eager"},
    "serve": {
        "worker-cls": "slowdowns.FaultyWorker",
        "middleware": "slowdowns.Delay",
        "disable-uvicorn-access-log": True,
    },
    "env": {"PYTHONPATH": str(Path(__file__).with_name("injected"))},
}
_ONE_SHOT = Round("one shot", batch=32, input=64, output=64)
_BENCHMARKS = (
    Benchmark(name="full", input=64, output=64, concurrency=4, requests=48),
    Benchmark(name="paced", input=64, output=64, concurrency=4, requests=12, rate=2),
)
_BENCH_KEYS = {
    "output tokens a second": "output_throughput",
    "time to first token": "mean_ttft_ms",
    "time per token": "mean_tpot_ms",
}

Entry = dict[str, Any]  # a line of the log


class Servers:
    """Two launches of each build, as in a real comparison. They stay up, so a swap costs no launch."""

    def __init__(self, deployment: Deployment, starter: Starter, lock: HostLock) -> None:
        keys = [(service, placement) for service in (MAIN, OTHER) for placement in (0, 1)]

        def start(key: tuple[str, int]) -> Server:
            name = key[0] + "-swapped" * key[1]
            return deployment.start(name, starter, deployment.case, keys.index(key) % 2)

        self._servers = dict(zip(keys, in_threads(start, keys), strict=True))
        self._builds = Builds(deployment, starter, lock)
        self._load = LoadGenerator(Workloads(self._servers[OTHER, 0]))
        self._seed = 0
        for server in self._servers.values():
            for work in (*self._load.rounds(), _ONE_SHOT):
                self._time(server, work)

    def plant(self, fault: dict[str, float]) -> None:
        """Give every server a file, since reading one takes time too."""
        for (service, _), server in self._servers.items():
            own = fault if service == MAIN else {}
            write_atomically(server.site.scratch / "fault.json", json.dumps(own))

    def compare_speed(self, seconds: float) -> Entry:
        """Return our verdict with the time of every round, and then upstream's verdict."""
        alternation = Alternation(self._load.rounds(), DEFAULT_SLOWDOWN, seconds)
        offset = self._seed = self._seed + 100_000  # or prompts would be in the prefix cache
        rounds: dict[int, Entry] = {}

        def time_round(service: str, work: Round, seed: int) -> float:
            took = self._load.time_round(self._servers[service, alternation.placement], work, offset + seed)
            entry = rounds.setdefault(seed, {"work": work.name, "placement": alternation.placement})
            entry[service] = round(took, 6)
            return took

        while not alternation.finished:
            alternation.run_placement(time_round)
        self._seed += 100_000
        baseline = self._time(self._servers[OTHER, 0], _ONE_SHOT)
        speed = baseline / self._time(self._servers[MAIN, 0], _ONE_SHOT)
        return {
            "verdict": alternation.gate.decide(),
            "seconds": round(alternation.spent, 1),
            "placements": alternation.placements,
            "slowdown": round(alternation.gate.estimate("every workload").slowdown, 4),
            "message": alternation.finding(),
            "upstream fails": speed < UPSTREAM_THRESHOLD,
            "rounds": list(rounds.values()),
        }

    def compare_answers(self) -> Entry:
        """Return what the checks of logprobs and counters say."""
        other = OtherBuild(self._builds, SpeedConfig(DEFAULT_SLOWDOWN, 0, Path(), "cpu", False, ""))
        other.measure(lambda _: {}, timed=True)
        measured: Entry = {}
        comparison = BuildComparison(other, Workloads(self._servers[MAIN, 0]), measured, [], [])
        try:
            comparison.check_counters()
            comparison.check_logprobs()
        except AssertionError as failure:
            return {"verdict": "failed", "message": str(failure)}
        return {"verdict": "passed", "message": json.dumps(measured)}

    def compare_with_bench_serve(self) -> Iterator[Entry]:
        """Yield our figures, before and after those of `vllm bench serve` on the same server."""
        server = self._servers[OTHER, 0]
        for benchmark in _BENCHMARKS:
            before = self._load.benchmark(server, benchmark)
            theirs = _bench_serve(server, benchmark)
            after = self._load.benchmark(server, benchmark.model_copy(update={"name": "again"}))
            lines = [benchmark.name]
            for metric, ours in before.items():
                figures = f"{ours:.4g} and {after[metric]:.4g}, against {theirs[_BENCH_KEYS[metric]]:.4g}"
                lines.append(f"  {metric}: {figures}")
            yield {"verdict": "measured", "message": "\n".join(lines)}

    def _time(self, server: Server, work: Round) -> float:
        self._seed += 1
        return self._load.time_round(server, work, self._seed)


def _bench_serve(server: Server, benchmark: Benchmark) -> Entry:
    result = server.folder / "bench.json"
    options = {
        "base-url": server.url,
        "model": server.model_path,
        "served-model-name": server.name,
        "dataset-name": "random",
        "random-input-len": benchmark.input,
        "random-output-len": benchmark.output,
        "num-prompts": benchmark.request_count,
        "max-concurrency": benchmark.concurrency,
        "request-rate": benchmark.rate or "inf",
        "temperature": 0,
        "seed": int(time.time()),
        "ready-check-timeout-sec": 0,
        "result-filename": result,
    }
    command = [str(server.engine.python), "-m", "vllm.entrypoints.cli.main", "bench", "serve"]
    command += ["--ignore-eos", "--save-result", *(f"--{name}={value}" for name, value in options.items())]
    env = {**os.environ, "no_proxy": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    subprocess.run(command, env=env, check=True, timeout=200, stdout=subprocess.DEVNULL)
    figures: Entry = json.loads(result.read_bytes())
    assert figures["completed"] == benchmark.request_count
    return figures


@contextmanager
def running() -> Iterator[Servers]:
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="npu-matrix-speed-"))
        print(f"Logs: {folder}", flush=True)
        (folder / "matrix.yaml").write_text(json.dumps(_MATRIX))
        engine = open_engine(Options("cpu"))
        [case] = Planner([read_matrix(folder / "matrix.yaml")], engine, None).plan("pr").cases
        dispatcher = stack.enter_context(closing(Dispatcher(engine.platform, None, print)))
        starter = stack.enter_context(closing(Starter(engine)))
        starter.warm_up(case)
        deployment = Deployment(case, dispatcher.wait_for(Job("speed_gate", 2, 300)), folder)
        stack.callback(deployment.stop)
        yield Servers(deployment, starter, HostLock(print))
