"""The requests that are timed: short rounds for comparing two builds, and benchmarks."""

import json
import os
import random
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, median

import psutil

from harness.checks.workloads import Workloads
from harness.errors import HarnessError
from harness.matrix.benchmarks import Benchmark
from harness.services.completions import COMPLETIONS, complete_batch
from harness.services.server import Server
from harness.services.threads import in_threads
from harness.speed.measurement import Metric

_PREFILL_BATCHES = (1, 4)
_DECODE_BATCHES = (1, 4, 16, 64)
_LONGEST_PREFILL = 1024
_DECODE_PROMPT = 2
_DECODE_TOKENS = 16

# A short benchmark is repeated, and the median counts.
_ENOUGH_SECONDS = 5.0
_MOST_REPEATS = 5
_BUSIEST_CLIENT = 0.9  # of one core, which is all that Python's threads can use

_FIXED_LENGTH = {"temperature": 0, "ignore_eos": True}

Figures = dict[Metric, float]


@dataclass(frozen=True)
class Round:
    """One batch of equal requests for each DP rank."""

    phase: str
    batch: int
    input: int
    output: int

    @property
    def name(self) -> str:
        return f"{self.phase}, batch of {self.batch}"


class LoadGenerator:
    """Times a case's servers. The same seed gives every server the same prompts, which no cache holds yet."""

    def __init__(self, workloads: Workloads) -> None:
        # Between two tokens of plain text there are no special ones, such as an image's placeholder.
        text = workloads.document[1:]
        self._vocabulary = range(min(text), max(text) + 1)
        self._limits = workloads.limits
        self._ranks = workloads.ranks

    def rounds(self) -> list[Round]:
        """Return prefill and decode apart, each at several batch sizes that the server can hold."""
        most = self._limits.max_num_seqs
        length = min(_LONGEST_PREFILL, self._limits.max_model_len // 2)
        rounds = [Round("prefill", min(batch, most), length, 1) for batch in _PREFILL_BATCHES]
        for batch in _DECODE_BATCHES:
            rounds.append(Round("decode", min(batch, most), _DECODE_PROMPT, _DECODE_TOKENS))
        return list(dict.fromkeys(rounds))

    def time_round(self, server: Server, work: Round, seed: int) -> float:
        """Return the seconds that the server takes to answer."""
        chance = random.Random(f"{work.name} {seed}")
        batches = []
        for rank in self._ranks:
            batches.append((rank, [self._prompt(chance, work.input) for _ in range(work.batch)]))
        options = {"max_tokens": work.output, "return_token_ids": True, **_FIXED_LENGTH}

        def send(batch: tuple[int | None, list[list[int]]]) -> None:
            for choice in complete_batch(server, batch[1], options, batch[0]):
                _require_length(work.name, len(choice["token_ids"]), work.output)

        began = time.perf_counter()
        if len(batches) == 1:
            send(batches[0])
        else:
            in_threads(send, batches)
        return time.perf_counter() - began

    def benchmark(self, server: Server, benchmark: Benchmark) -> Figures:
        """Return the figures as `vllm bench serve` defines them. The two latencies are means, in ms."""
        length = benchmark.prefix + benchmark.input + benchmark.output
        if length > self._limits.max_model_len:
            raise HarnessError(
                f"The benchmark {benchmark.name} needs {length:,} tokens for each request, and the server's "
                f"context is {self._limits.max_model_len:,}. Shorten it, or raise `max-model-len`."
            )
        one_batch = min(benchmark.concurrency, benchmark.request_count)
        shortened = {"requests": one_batch, "output": min(benchmark.output, _DECODE_TOKENS), "rate": None}
        self._run(server, benchmark.model_copy(update=shortened), "warm-up")
        runs: list[Figures] = []
        deadline = time.monotonic() + _ENOUGH_SECONDS
        while not runs or (len(runs) < _MOST_REPEATS and time.monotonic() < deadline):
            runs.append(self._run(server, benchmark, str(len(runs))))
        return {metric: median(run[metric] for run in runs) for metric in runs[0]}

    def _run(self, server: Server, benchmark: Benchmark, seed: str) -> Figures:
        chance = random.Random(f"{benchmark.name} {seed}")
        prefix = self._prompt(chance, benchmark.prefix)
        salt = uuid.uuid4().hex  # the server behind --url may have had these prompts before
        requests = []
        for arrival in _arrivals(benchmark, chance):
            requests.append((arrival, prefix + self._prompt(chance, benchmark.input)))

        def send(request: tuple[float, list[int]]) -> tuple[float, float]:
            time.sleep(max(0.0, began + request[0] - time.perf_counter()))
            return _time_stream(server, benchmark, request[1], salt)

        began, used = time.perf_counter(), time.process_time()
        latencies = in_threads(send, requests, benchmark.concurrency)
        seconds = time.perf_counter() - began
        if seconds > 1 and time.process_time() - used > _BUSIEST_CLIENT * seconds:
            raise HarnessError(
                f"The benchmark {benchmark.name} kept the harness's client fully busy, so it would not "
                "measure the server. Lower its `concurrency`."
            )
        figures: Figures = {
            "output tokens a second": len(requests) * benchmark.output / seconds,
            "time to first token": 1000 * fmean(first for first, _ in latencies),
        }
        if decoding := fmean(last - first for first, last in latencies):
            figures["time per token"] = 1000 * decoding / (benchmark.output - 1)
        return figures

    def _prompt(self, chance: random.Random, length: int) -> list[int]:
        return chance.choices(self._vocabulary, k=length)


def _arrivals(benchmark: Benchmark, chance: random.Random) -> list[float]:
    """Return when each request is due: at random, and scaled so that the mean rate is exact."""
    count = benchmark.request_count
    if not benchmark.rate:
        return [0.0] * count
    times = list(accumulate(chance.expovariate(1) for _ in range(count)))
    return [each / times[-1] * count / benchmark.rate for each in times]


def _time_stream(server: Server, benchmark: Benchmark, prompt: list[int], salt: str) -> tuple[float, float]:
    """Return the seconds until one request's first token, and until its last."""
    body = {"model": server.name, "prompt": prompt, "max_tokens": benchmark.output, **_FIXED_LENGTH}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": salt}
    began = time.perf_counter()
    times, tokens = [], 0
    for event in server.stream(COMPLETIONS, body):
        if event == "[DONE]":
            continue
        chunk = json.loads(event)
        if "error" in chunk:
            raise HarnessError(f"A request of the benchmark {benchmark.name} failed: {chunk['error']}")
        if chunk["choices"]:
            times.append(time.perf_counter() - began)
        if chunk.get("usage"):
            tokens = chunk["usage"]["completion_tokens"]
    _require_length(f"the benchmark {benchmark.name}", tokens, benchmark.output)
    if benchmark.output == 1:
        return times[0], times[0]
    return times[0], times[-1]


def _require_length(workload: str, tokens: int, wanted: int) -> None:
    if tokens != wanted:
        raise HarnessError(
            f"A request of {workload} got {tokens} of its {wanted} tokens, so its time would mean nothing."
        )


class OutsideLoad:
    """Measures how much of the cores other programs use, from when it is made."""

    def __init__(self, server: Server) -> None:
        self._processes = {psutil.Process()}
        for part in (server, *server.parts.values()):
            self._processes.update(part.process.processes())
        self._cores = os.sched_getaffinity(0)
        self._began = time.monotonic()
        self._used = self._outside_seconds()

    def share(self) -> float:
        return (self._outside_seconds() - self._used) / (time.monotonic() - self._began) / len(self._cores)

    def _outside_seconds(self) -> float:
        seconds = 0.0
        for core, times in enumerate(psutil.cpu_times(percpu=True)):
            if core in self._cores:
                seconds += times.user + times.nice + times.system + times.steal
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                own = process.cpu_times()
                seconds -= own.user + own.system
        return seconds
