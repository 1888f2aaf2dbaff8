"""Checks that take time: a long run, and the speed of each batch size against its neighbour's."""

import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from typing import Any

import psutil

from harness.checks.client import MAX_PROMPT_LOGPROBS, CompletionClient, Rank
from harness.checks.logprobs import LogprobComparator
from harness.checks.sampling import mixed_requests, require_allowed_tokens, require_fair_draws
from harness.checks.traffic import Reply, ValidRequest, send_all
from harness.checks.workloads import Workloads
from harness.engines.evidence import worker_name
from harness.errors import Findings, require

_ROUND_TOKENS = 128
_SHORT_TOKENS = 16
_PROMPT = 8
_PASSAGE = 256
_WITH_TIME = "Suspect what changes with time, such as a rebalance of experts or a buffer that wraps."

_MIB = 2**20
# Caches and allocators grow in steps, and then rest. A leak grows by this much between all readings.
_LEAK_BYTES = 2 * _MIB
_READINGS = 7  # in a row, before growth counts as a leak
_STEPS_PER_READING = 200
_FIRST_READINGS = 3  # after which a suspect makes the run longer

_ALL_SIZES_UP_TO = 32
_TIMED_TOKENS = 6
_FAR_SLOWER = 3  # times
_RETRIES = 6


def check_soak(workloads: Workloads, oracle: LogprobComparator, steps: int = 1000) -> None:
    """Run mixed requests for ``steps`` engine steps or more, and check answers, logprobs and memory."""
    passage = workloads.excerpt(0, _PASSAGE)
    positions = range(1, len(passage))
    has_logprobs = "logprobs" in workloads.server.capabilities
    before = workloads.score_document(positions) if has_logprobs else []  # as the first check scored it

    memory = _Memory(workloads)
    replies: list[Reply] = []
    done, rounds, read_at = 0, 0, 0
    while done < steps or memory.needs_more_readings():
        # The first round has an answer that crosses many blocks.
        length = _ROUND_TOKENS if rounds else MAX_PROMPT_LOGPROBS
        new, took = _run_round(workloads, oracle, rounds, length, done)
        replies += new
        rounds += 1
        done += took
        if done - read_at >= _STEPS_PER_READING:
            memory.read()
            read_at = done
    oracle.measured["engine steps"] = done
    memory.require_level(oracle)
    if has_logprobs:
        after = CompletionClient(workloads.server).score(passage, positions, workloads.ranks[0])
        subject = f"the document after {done} steps"
        oracle.require_close(oracle.diff(after, before), subject, "those at the start", _WITH_TIME)
        require_fair_draws(workloads, replies)


def _run_round(
    workloads: Workloads, oracle: LogprobComparator, number: int, length: int, done: int
) -> tuple[list[Reply], int]:
    """Send a long request to each DP rank beside many short ones. Return those, and the steps it took."""
    client = CompletionClient(workloads.server)  # with no scores from earlier rounds
    length = min(length, min(workloads.limits.max_model_len, MAX_PROMPT_LOGPROBS) - _PROMPT - 1)
    options: dict[str, Any] = {"temperature": 1, "max_tokens": length}
    short = []
    if "logprobs" in workloads.server.capabilities:
        options["logprobs"] = 1
        short = mixed_requests(workloads, _SHORT_TOKENS, first_seed=(number + 1) * 10**6)
    prompt = workloads.excerpt(0, _PROMPT)
    long = [ValidRequest("a long answer", prompt, options, rank) for rank in workloads.ranks]
    before = _steps(client, workloads.ranks[0])
    replies = send_all(client, long + short)
    took = int(_steps(client, workloads.ranks[0]) - before) or length  # without statistics, a token is a step

    subject = f"long answers in steps {done} to {done + took} of the long run"
    advice = f"{_WITH_TIME} Or suspect what changes with an answer's length."
    oracle.require_consistent(client, [reply.answers[0] for reply in replies[: len(long)]], subject, advice)
    require_allowed_tokens(replies[len(long) :], f"after step {done} of the long run")
    return replies[len(long) :], took


def _steps(client: CompletionClient, rank: Rank) -> float:
    counts = client.metrics().by_rank("vllm:iteration_tokens_total_count")
    return counts.get(str(rank or 0), 0)


class _Memory:
    """Readings of the memory that each of a server's processes and workers uses."""

    def __init__(self, workloads: Workloads) -> None:
        self._server = workloads.server
        self._readings: dict[str, list[int]] = defaultdict(list)

    def read(self) -> None:
        for process in self._server.process.processes():
            with suppress(psutil.Error):  # it has ended
                name = f"Host memory of {process.name()} (pid {process.pid})"
                self._readings[name].append(process.memory_info().rss)
        if self._server.engine.platform.sleep_frees_memory:  # it has a device
            for report in self._server.gather("npu_matrix_device_memory"):
                self._readings[f"Device memory of {worker_name(report)}"].append(report["used"])

    def needs_more_readings(self) -> bool:
        """Return whether some memory is still growing, but not yet for long enough to call it a leak."""
        for name in self._growing(_READINGS):
            if not _slows_down(self._readings[name][-_READINGS:]):
                return False
        count = max(map(len, self._readings.values()), default=_READINGS)
        return count < _FIRST_READINGS or (count < 3 * _READINGS and bool(self._growing(_FIRST_READINGS)))

    def require_level(self, oracle: LogprobComparator) -> None:
        if not self._readings:
            oracle.not_judged.append("memory over time (the server's processes are not ours)")
        figures = {name: [used // _MIB for used in all_used] for name, all_used in self._readings.items()}
        oracle.measured["MiB"] = figures
        leaks = [f"{name} does not level off: {figures[name]} MiB." for name in self._growing(_READINGS)]
        require(not leaks, f"{' '.join(leaks)} It was read every {_STEPS_PER_READING} steps or more.")

    def _growing(self, count: int) -> list[str]:
        """Return the names of those that grew between each two of the last ``count`` readings."""
        names = []
        for name, used in self._readings.items():
            rises = [later - earlier for earlier, later in pairwise(used[-count:])]
            if len(used) >= count and min(rises) >= _LEAK_BYTES:
                names.append(name)
        return names


def _slows_down(readings: list[int]) -> bool:
    """Return whether the second half grew less than half as much as the first, as a cache that fills does."""
    first, middle, last = readings[0], readings[len(readings) // 2], readings[-1]
    return last - middle < (middle - first) / 2


def check_batch_sizes(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Check that each batch size answers rightly, and is not far slower than the next larger one."""
    client, rank = workloads.client, workloads.ranks[0]
    smallest = range(1, min(workloads.limits.max_num_seqs, _ALL_SIZES_UP_TO) + 1)
    sizes = sorted({*smallest, *workloads.drain_sizes})
    seconds: dict[int, float] = {}
    answers = {}

    def run(size: int) -> None:
        prompts = [workloads.excerpt(0, 2 + index % 2) for index in range(size)]
        began = time.monotonic()
        answers[size] = client.generate(prompts, _TIMED_TOKENS, rank)[-2:]
        took = time.monotonic() - began
        seconds[size] = min(took, seconds.get(size, took))

    def is_far_slower(size: int, larger: int) -> bool:
        return seconds[size] > _FAR_SLOWER * seconds[larger]

    for size in sizes:
        run(size)
    findings = []
    for size, larger in pairwise(sizes):
        # A busy host or a first compilation slows one try. Only the best of several counts.
        for _ in range(_RETRIES):
            if is_far_slower(size, larger):
                run(larger)
                run(size)
        if is_far_slower(size, larger):
            findings.append(
                f"A batch of {size} takes {seconds[size]:.3f} s at best, and one of {larger} only "
                f"{seconds[larger]:.3f} s. Suspect a size that misses its graph, or that is compiled anew."
            )
    oracle.measured["seconds by batch size"] = {size: round(took, 4) for size, took in seconds.items()}
    if findings:
        raise Findings(findings)
    advice = "If a draining batch is right, suspect a batch size that it skips."
    everything = [answer for some in answers.values() for answer in some]
    oracle.require_consistent(client, everything, "batches of each size", advice)
