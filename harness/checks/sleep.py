"""Runs several sleep cycles, and checks that each really happened and changed no answer.

The proof comes from the workers: the routes answer 200 even when no worker did anything.
The harness never resets the prefix cache, since blocks that outlive a sleep are among the bugs it looks for.
"""

import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness.checks.checkpoint import write_changed_copy
from harness.checks.client import MAX_PROMPT_LOGPROBS, Completion, CompletionClient
from harness.checks.logprobs import LogprobComparator, on_rank
from harness.checks.workloads import Workloads
from harness.engines.evidence import worker_name
from harness.errors import HarnessError, require
from harness.services.errors import RequestFailed, ServerFault
from harness.services.server import Server

_ANSWER_TOKENS = 3
_PAST_BLOCK = 8

_MIB = 2**20
_LEAST_FREED = 0.8  # of the weights' size
_LEAK_BYTES = 64 * _MIB
_IDLE_SECONDS = 300

ByWorker = dict[str, dict[str, Any]]


def check_sleep_cycles(workloads: Workloads, oracle: LogprobComparator, more_cycles: int = 0) -> None:
    """Run three cycles at level 2 or four at level 1, and ``more_cycles``. One loads changed weights."""
    server, case = workloads.server, workloads.server.case
    cycles = _Cycles(workloads, oracle)
    reload = server.model_path if case.sleep == 2 else None
    for _ in range(1 + more_cycles):
        cycles.require_unchanged(reload)
    if case.sleep == 1:  # a fault may show only in the second waking, and a reload would hide it
        cycles.require_unchanged(None)
    if server.site.node or not server.engine.reload_calls(case, server.model_path):
        why = "other hosts cannot read the copy" if server.site.node else "this release cannot reload them"
        oracle.not_judged.append(f"changed weights: {why}")
        cycles.require_unchanged(reload)
    else:
        with tempfile.TemporaryDirectory(prefix="changed-", dir=server.site.scratch) as folder:
            cycles.require_changed(Path(folder), write_changed_copy(server.model_path, Path(folder)))
        reload = server.model_path
    cycles.require_unchanged(reload)
    cycles.require_same_passage()
    cycles.sleeper.require_no_leak()


class _Cycles:
    """Runs sleep cycles, and compares the answers after each with those before the first."""

    def __init__(self, workloads: Workloads, oracle: LogprobComparator) -> None:
        self._workloads, self._oracle = workloads, oracle
        # Two blocks, since EAGLE and MTP drop the last block of a cache hit.
        self._prompt = workloads.excerpt(5, 2 * workloads.limits.block_size + _PAST_BLOCK)
        self._before = [scores for _, scores in self._ask(workloads.client)]
        # More tokens in a step than any decode batch or graph has take other kernels and MoE communication.
        limits = workloads.limits
        length = min(2 * max([limits.max_num_seqs, *limits.capture_sizes]) + 1, MAX_PROMPT_LOGPROBS)
        self._passage = workloads.excerpt(0, length)
        self._passage_before = workloads.score_document(range(1, len(self._passage)))
        self.sleeper = Sleeper(workloads.server, oracle.measured)

    def require_unchanged(self, weights: Path | None) -> None:
        cycle = self.sleeper.cycle(weights)
        client = CompletionClient(self._workloads.server)
        for (answer, scores), before in zip(self._ask(client), self._before, strict=True):
            self._require_same(scores, before, f"a prompt{on_rank(answer.rank)} after sleep cycle {cycle}")
            self._require_fresh_cache(client, answer, cycle)

    def require_changed(self, weights: Path, matrix: str) -> None:
        cycle = self.sleeper.cycle(weights)
        client = CompletionClient(self._workloads.server)
        for (answer, scores), before in zip(self._ask(client), self._before, strict=True):
            diff = self._oracle.diff(scores, before)
            self._oracle.measured[f"changed weights{on_rank(answer.rank)}"] = diff.record()
            require(
                not diff.within_noise,
                f"A checkpoint with {matrix} negated was loaded, yet logprobs{on_rank(answer.rank)} moved "
                f"by only {diff}. The reload was skipped, or the kernels read an old copy of the weights.",
            )
            self._require_fresh_cache(client, answer, cycle)

    def require_same_passage(self) -> None:
        [scores] = self._workloads.client.prompt_logprobs([self._passage], self._workloads.ranks[0])
        self._require_same(scores, self._passage_before, "a longer prompt after the last sleep cycle")

    def _require_same(self, scores: list[float], before: list[float], subject: str) -> None:
        diff = self._oracle.diff(scores, before)
        advice = "" if diff.within_noise else self.sleeper.describe_damage()
        self._oracle.require_close(diff, subject, "those before the first sleep", advice)

    def _require_fresh_cache(self, client: CompletionClient, answer: Completion, cycle: int) -> None:
        advice = "The prompt was also sent before the sleep: suspect prefix cache blocks that outlived it."
        self._oracle.require_consistent(client, [answer], f"an answer after sleep cycle {cycle}", advice)

    def _ask(self, client: CompletionClient) -> list[tuple[Completion, list[float]]]:
        """Return each rank's answer, which may come from the prefix cache, and its prompt's logprobs."""
        answers = [client.generate([self._prompt], _ANSWER_TOKENS, rank)[0] for rank in self._workloads.ranks]
        positions = range(1, min(len(self._prompt), MAX_PROMPT_LOGPROBS))
        return [(answer, client.score(answer.sequence, positions, answer.rank)) for answer in answers]


class Sleeper:
    """Puts a server to sleep and wakes it, with proof from its workers that each step happened."""

    def __init__(self, server: Server, measured: dict[str, Any]) -> None:
        self._server, self._measured = server, measured
        self._level = server.case.sleep
        self._original = self._checksums()
        self._cycles = 0
        self._used: dict[str, list[int]] = {}  # awake, after each cycle

    def cycle(self, weights: Path | None) -> int:
        """Sleep and wake as an RL framework does, loading ``weights`` if given. Return the cycle's number."""
        self._cycles += 1
        server = self._server
        by_memory = server.engine.platform.sleep_frees_memory
        awake = self._checksums()
        _sleep(server)
        require(server.get("/is_sleeping")["is_sleeping"], "/sleep succeeded, yet /is_sleeping says false.")
        if by_memory:
            self._wake_weights_watching_memory()
        else:
            self._wake_weights_watching_values(awake)
        if weights:
            if self._level == 1:
                self._require_restored(awake)
            for call in server.engine.reload_calls(server.case, weights):
                server.post("/collective_rpc", call)
        server.post("/wake_up?tags=kv_cache")
        require(
            not server.get("/is_sleeping")["is_sleeping"], "Both tags were woken, yet /is_sleeping says true."
        )
        if by_memory:
            for worker, memory in self._memory().items():
                self._used.setdefault(worker, []).append(memory["used"])
        return self._cycles

    def require_no_leak(self) -> None:
        """Fail if memory grew in every cycle. Growth in one cycle alone may be an allocator's cache."""
        for worker, used in self._used.items():
            figures = [amount // _MIB for amount in used]
            self._measured[f"MiB used after each cycle, {worker}"] = figures
            require(
                min(later - earlier for earlier, later in pairwise(used)) < _LEAK_BYTES,
                f"Device memory grows with every sleep cycle on {worker}: {figures} MiB.",
            )

    def describe_damage(self) -> str:
        """Return a sentence that names the tensors that are not what they were before the first sleep."""
        lost = self._changed_since(self._original)
        return lost or "Parameters and buffers look restored, so suspect a derived copy or the KV cache."

    def _require_restored(self, awake: ByWorker) -> None:
        """Fail if waking changed a tensor. Call it before a reload, which would hide the damage."""
        lost = self._changed_since(awake)
        require(not lost, f"Waking from level 1 damaged the weights. {lost}")

    def _changed_since(self, before: ByWorker) -> str:
        for worker, checksums in self._checksums().items():
            if names := _differing(before[worker], checksums):
                shown = ", ".join(names[:3])
                if len(names) > 3:
                    shown += " and others"
                return f"On {worker}, {len(names)} of {len(checksums)} tensors were not restored: {shown}."
        return ""

    def _wake_weights_watching_memory(self) -> None:
        # A drop on falling asleep proves little: the freed KV cache alone is larger than most weights.
        asleep = self._memory()
        self._server.post("/wake_up?tags=weights")
        for worker, woken in self._memory().items():
            size, rise = woken["weights"], woken["used"] - asleep[worker]["used"]
            self._measured[f"MiB taken by waking the weights, {worker}"] = rise // _MIB
            require(
                rise >= _LEAST_FREED * size,
                f"The sleep did not free the weights on {worker}: waking them took {rise // _MIB} MiB "
                f"of device memory, and they hold {size // _MIB} MiB.",
            )
            offloaded = asleep[worker]["offloaded"]
            require(
                (offloaded > size / 2) == (self._level == 1),
                f"That was no level {self._level} sleep on {worker}: {offloaded // _MIB} of {size // _MIB} "
                "MiB of weights went to the host. Level 1 keeps a copy there and level 2 keeps none.",
            )

    def _wake_weights_watching_values(self, awake: ByWorker) -> None:
        for worker, asleep in self._checksums().items():
            require(
                not _mostly_same(awake[worker], asleep),
                f"The sleep did nothing on {worker}: /sleep succeeded, and the weights are still in place.",
            )
        self._server.post("/wake_up?tags=weights")
        for worker, woken in self._checksums().items():
            restored = _mostly_same(awake[worker], woken)
            require(
                restored == (self._level == 1),
                f"That was no level {self._level} sleep on {worker}: the weights were "
                f"{'restored' if restored else 'lost'}. Level 1 keeps a copy of them and level 2 keeps none.",
            )

    def _checksums(self) -> ByWorker:
        return {worker: one["checksums"] for worker, one in self._gather("npu_matrix_weights").items()}

    def _memory(self) -> ByWorker:
        return self._gather("npu_matrix_memory")

    def _gather(self, method: str) -> ByWorker:
        reports, cards = self._server.gather(method), self._server.case.cards
        require(len(reports) == cards, f"Only {len(reports)} of {cards} workers answered {method}.")
        return {worker_name(report): report for report in reports}


def check_wake_is_refused(server: Server) -> None:
    """Check that a server with NZ weights refuses to wake, with the message of the engine's guard."""
    expected = server.engine.wake_refusal
    _sleep(server)
    try:
        server.post("/wake_up")
    except (RequestFailed, ServerFault) as failure:
        # The HTTP answer may be a bare 500, with the worker's message only in the log.
        said = str(failure) + server.read_log()
        require(expected in said, f"Waking failed, but not with the guard's '{expected}': {failure}")
    else:
        raise AssertionError(f"The server woke with NZ weights. It must refuse with '{expected}'.")


def _sleep(server: Server) -> None:
    if server.case.parallel.dp > 1 and server.case.launcher == "serve":
        _wait_for_idle_ranks(server)
    server.post(f"/sleep?level={server.case.sleep}")


def _wait_for_idle_ranks(server: Server) -> None:
    """Return once no DP rank runs dummy steps. Before vLLM 0.17, a sleep does not wait for that.

    Ranks run up to 32 such steps after the last answer.
    An engine that is still running takes a step between any two calls to its workers.
    """
    deadline = time.monotonic() + _IDLE_SECONDS
    before = server.gather("npu_matrix_dummy_steps")
    while (now := server.gather("npu_matrix_dummy_steps")) != before:
        if time.monotonic() > deadline:
            raise HarnessError(f"The DP ranks still run dummy steps {_IDLE_SECONDS} s after the last answer.")
        before = now


def _differing(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name, checksum in before.items() if after.get(name) != checksum]


def _mostly_same(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Return whether few tensors changed."""
    # Even a sleep leaves some as they were: buffers outlive it, and a wiped bias of zeros looks the same.
    return len(_differing(before, after)) < len(before) / 4
