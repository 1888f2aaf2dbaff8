"""Fake servers that move a fake clock, so that no test depends on how busy the machine is."""

import contextlib
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness.checks.workloads import Workloads
from harness.matrix.benchmarks import Benchmark
from harness.services.deployment import MAIN
from harness.speed import counters, evaluator, load
from harness.speed.against import BuildComparison, OtherBuild
from harness.speed.builds import OTHER, Builds
from harness.speed.config import SpeedConfig
from harness.speed.evaluator import SpeedEvaluator
from harness.testing import FakeServer, make_case

CHAT = Benchmark(name="chat", input=8, output=4, concurrency=1, requests=2)


class Clock:
    now = 0.0

    def perf_counter(self):
        return self.now

    monotonic = perf_counter

    def process_time(self):
        return 0.0

    def sleep(self, seconds):
        self.now += seconds


class ClockedServer(FakeServer):
    """Takes 10 ms for each step, times what its build and its card say."""

    def __init__(self, world, build, card):
        super().__init__(world.case, max_model_len=96, max_num_seqs=4, block_size=8)
        self.folder = world.folder
        self.engine.describe = lambda: {"vllm": "fake"}
        self.logprob_error = build.logprob_error
        self.edit_reply = build.edit_reply
        self._world, self._build = world, build
        self._factor = world.cards.get(card, 1) * next(build.launches, 1)
        self._batches = 0

    def post(self, path, body=None, *, rank=None):
        if path.startswith(("/pause", "/resume")) and self._build.pauses:
            return ""
        if path == "/v1/completions" and not body.get("stream"):
            self._batches += 1
            self._take(body["max_tokens"], len(body["prompt"]))
        return super().post(path, body, rank=rank)

    def stream(self, path, body, *, rank=None):
        for _ in range(self._build.streamed(body["max_tokens"])):
            self._take(1, 1)
            yield '{"choices": [{}]}'
        yield self._build.last_event % self._build.streamed(body["max_tokens"])
        yield "[DONE]"

    def metrics(self):
        lines = [
            f'vllm:{name}{{engine="0"}} {each * self._batches}.0' for name, each in self._build.counts.items()
        ]
        lines.append(f'vllm:cache_config_info{{block_size="8",num_gpu_blocks="{self._build.blocks}"}} 1.0')
        return "\n".join(lines)

    def _take(self, steps, batch):
        noise = self._world.chance.lognormvariate(0, self._world.noise)
        self._world.clock.sleep(0.01 * steps * self._factor * self._build.factor(steps, batch) * noise)


def build():
    return SimpleNamespace(
        factor=lambda steps, batch: 1,
        launches=iter(()),  # a factor for each launch
        logprob_error=lambda step: 0,
        edit_reply=lambda body, choices: None,
        streamed=lambda tokens: tokens,
        last_event='{"choices": [], "usage": {"completion_tokens": %d}}',
        counts={
            "iteration_tokens_total_count": 100,
            "num_preemptions_total": 0,
            "prefix_cache_hits_total": 64,
        },
        blocks=100,
        pauses=True,
        fault=None,
    )


class World:
    """One case with two builds. It stands for the deployment, and for the host's lock."""

    def __init__(self, folder):
        self.folder = folder
        self.clock, self.chance, self.noise = Clock(), random.Random(0), 0.002
        self.ours, self.theirs = build(), build()
        self.cards = {}  # a factor for a slow one
        self.outside_load = 0.0
        self.lease = SimpleNamespace(cards=(0, 1))
        self.config = SpeedConfig(0.05, 20, folder / "baselines", "a2", False, "  HOW TO RECORD")
        self.set_case([])

    def set_case(self, benchmarks, **arguments):
        self.case = make_case(**arguments)
        vars(self.case)["benchmarks"] = benchmarks

    def start(self, name, starter, case, first_card):
        assert first_card not in self._on.values(), "two servers on one card"
        if starter.fault:
            raise starter.fault
        self.launched.append(name)
        self._on[name] = first_card
        self.servers[name] = ClockedServer(self, starter, first_card)
        return self.servers[name]

    def stop(self, only=None):
        for name in list(self.servers):
            if only in (None, name):
                del self.servers[name], self._on[name]

    def progress(self, text):
        pass

    def alone(self, who):
        return contextlib.nullcontext()

    def _builds(self):
        self.servers, self._on, self.launched = {}, {}, []
        self.results, self.not_judged, self.measured = [], [], {}
        return Builds(self, self.ours, self)

    def against(self):
        builds = self._builds()
        builds.starters[OTHER] = self.theirs
        other = OtherBuild(builds, self.config)
        other.measure(lambda server: {}, timed=True)
        return BuildComparison(
            other, Workloads(builds.server(MAIN)), self.measured, self.results, self.not_judged
        )

    def speed(self, **options):
        builds = self._builds()
        config = replace(self.config, **options)
        return SpeedEvaluator(builds, Workloads(builds.server(MAIN)), config, self.results, self.not_judged)

    def outcomes(self):
        return Counter(result.outcome for result in self.results)

    def figure(self, metric):
        return next(result for result in self.results if result.metric == metric)


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path)
    monkeypatch.setattr(load, "time", world.clock)
    monkeypatch.setattr(counters, "time", world.clock)
    monkeypatch.setattr(evaluator, "OutsideLoad", lambda _: SimpleNamespace(share=lambda: world.outside_load))
    return world
