"""Several sleep cycles, and what the server must compute after each.

The harness never resets the prefix cache: blocks that outlive a sleep are among the bugs it looks for.
"""

import tempfile
from pathlib import Path

from harness.checks.checkpoint import write_changed_copy
from harness.checks.client import LONGEST_FORCED_PASS, Answer, Client
from harness.checks.oracle import Oracle, on_rank
from harness.checks.sleep import Sleeper
from harness.checks.verdict import require
from harness.checks.workloads import Workloads

_ANSWER_TOKENS = 3
_PAST_BLOCK = 8


def check_sleep_cycles(workloads: Workloads, oracle: Oracle) -> None:
    server, case = workloads.server, workloads.server.case
    cycles = _Cycles(workloads, oracle)
    reload = server.model_path if case.sleep == 2 else None
    cycles.require_unchanged(reload)
    if case.sleep == 1:  # a fault may show only in the second waking, and a reload would hide it
        cycles.require_unchanged(None)
    if server.site.node or not server.backend.reload_calls(case, server.model_path):
        why = "other hosts cannot read the copy" if server.site.node else "this release cannot reload them"
        oracle.not_judged.append(f"changed weights: {why}")
        cycles.require_unchanged(reload)
    else:
        with tempfile.TemporaryDirectory(prefix="changed-", dir=server.site.scratch) as folder:
            cycles.require_changed(Path(folder), write_changed_copy(server.model_path, Path(folder)))
        reload = server.model_path
    cycles.require_unchanged(reload)
    cycles.require_same_passage()
    cycles.sleeper.require_no_creep()


class _Cycles:
    def __init__(self, workloads: Workloads, oracle: Oracle) -> None:
        self._workloads, self._oracle = workloads, oracle
        # Two blocks, since EAGLE and MTP drop the last block of a cache hit.
        self._prompt = workloads.excerpt(5, 2 * workloads.limits.block_size + _PAST_BLOCK)
        self._before = [scores for _, scores in self._ask(workloads.client)]
        # More tokens in a step than any decode batch or graph has take other kernels and MoE communication.
        limits = workloads.limits
        length = min(2 * max([limits.max_num_seqs, *limits.capture_sizes]) + 1, LONGEST_FORCED_PASS)
        self._passage = workloads.excerpt(0, length)
        self._passage_before = workloads.score_document(range(1, len(self._passage)))
        self.sleeper = Sleeper(workloads.server, oracle.measured)

    def require_unchanged(self, weights: Path | None) -> None:
        cycle = self.sleeper.cycle(weights)
        client = Client(self._workloads.server)
        for (answer, scores), before in zip(self._ask(client), self._before, strict=True):
            self._require_same(scores, before, f"a prompt{on_rank(answer.rank)} after sleep cycle {cycle}")
            self._require_fresh_cache(client, answer, cycle)

    def require_changed(self, weights: Path, matrix: str) -> None:
        cycle = self.sleeper.cycle(weights)
        client = Client(self._workloads.server)
        for (answer, scores), before in zip(self._ask(client), self._before, strict=True):
            gap = self._oracle.gap(scores, before)
            self._oracle.measured[f"changed weights{on_rank(answer.rank)}"] = gap.record()
            require(
                not gap.within_noise,
                f"A checkpoint with {matrix} negated was loaded, yet logprobs{on_rank(answer.rank)} moved "
                f"by only {gap}. The reload was skipped, or the kernels read an old copy of the weights.",
            )
            self._require_fresh_cache(client, answer, cycle)

    def require_same_passage(self) -> None:
        [scores] = self._workloads.client.force([self._passage], self._workloads.ranks[0])
        self._require_same(scores, self._passage_before, "a longer prompt after the last sleep cycle")

    def _require_same(self, scores: list[float], before: list[float], subject: str) -> None:
        gap = self._oracle.gap(scores, before)
        advice = "" if gap.within_noise else self.sleeper.damage()
        self._oracle.require_close(gap, subject, "those before the first sleep", advice)

    def _require_fresh_cache(self, client: Client, answer: Answer, cycle: int) -> None:
        advice = "The prompt was also sent before the sleep: suspect prefix cache blocks that outlived it."
        self._oracle.require_consistent(client, [answer], f"an answer after sleep cycle {cycle}", advice)

    def _ask(self, client: Client) -> list[tuple[Answer, list[float]]]:
        """On each rank, an answer that may come from the prefix cache, and the scores of its prompt."""
        answers = [client.generate([self._prompt], _ANSWER_TOKENS, rank)[0] for rank in self._workloads.ranks]
        positions = range(1, min(len(self._prompt), LONGEST_FORCED_PASS))
        return [(answer, client.score(answer.sequence, positions, answer.rank)) for answer in answers]
