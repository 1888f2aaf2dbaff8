"""Guesses how long a case holds its NPUs, until a run has recorded that. None of these rates is measured."""

import math
import re

from harness.matrix.benchmarks import Benchmark
from harness.matrix.case import Case
from harness.matrix.tasks import Task

_PARAMETERS = re.compile(r"(?<![a-z0-9.])(?:(\d+)x)?(\d+(?:\.\d+)?)b(?![a-z0-9])")  # 235b or 8x7b, not a22b
_WEIGHT_BITS = re.compile(r"w(\d+)a\d|(?:int|fp)(\d)(?!\d)")
_GIB_ON_A_CARD = 20
_PROMPT_TOKENS_A_CARD_SECOND = 1000


def estimate_seconds(case: Case) -> float:
    size = weights_gib(case)
    loading = 2 * size
    graphs = {"eager": 0, "ge": 180}.get(case.graph or "", 60)
    if case.expect == "refusal":
        return 90 + loading + graphs
    step = 0.02 + 0.03 * min(1, size / 300)  # seconds for each output token of a request
    scoring = sum(_task_seconds(task, step) for task in case.model.tasks if task.required)
    timing = sum(_benchmark_seconds(benchmark, step, case.cards) for benchmark in case.benchmarks)
    sleeping = 4 * loading if case.sleep else 0
    return 150 + loading + graphs + scoring + timing + sleeping


def weights_gib(case: Case) -> float:
    """Return the checkpoint's size: as stated, or else as its name says, or else as its cards suggest."""
    model = case.model
    if model.weights_gib:
        return model.weights_gib
    name = model.source.lower().rstrip("/").rpartition("/")[2]
    parameters = _PARAMETERS.search(name)
    if not parameters:
        return _GIB_ON_A_CARD * min(case.cards, 32)
    quantized = _WEIGHT_BITS.search(f"{model.quantization} {name}")
    bits = int(quantized[1] or quantized[2]) if quantized else 16
    return int(parameters[1] or 1) * float(parameters[2]) * 1e9 * bits / 8 / 2**30


def _task_seconds(task: Task, step: float) -> float:
    answers = task.limit * task.repeats if task.limit else 500
    most = task.gen_kwargs.get("max_gen_toks")
    tokens = most / 8 if isinstance(most, int) else 256  # few answers come near the limit
    return max(120, math.ceil(answers / task.concurrency) * tokens * step)


def _benchmark_seconds(benchmark: Benchmark, step: float, cards: int) -> float:
    requests = benchmark.request_count
    if benchmark.published:
        return requests * benchmark.output / benchmark.published
    prefill = (benchmark.prefix + requests * benchmark.input) / (_PROMPT_TOKENS_A_CARD_SECOND * cards)
    decode = math.ceil(requests / benchmark.concurrency) * benchmark.output * step
    return max(prefill + decode, requests / (benchmark.rate or math.inf))
