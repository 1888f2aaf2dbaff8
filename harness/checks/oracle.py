"""Comparisons of logprobs that keep what they measured and explain a failure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.checks.client import Answer, Client, Rank
from harness.checks.tolerance import Gap, believed_noise, noise_range, rounds_activations
from harness.checks.verdict import require
from harness.services.server import Server


@dataclass(frozen=True)
class Oracle:
    noise: float
    measured: dict[str, Any]  # goes into the check's record
    reroutes: bool = False  # a mixture of experts in half precision or less
    not_judged: list[str] = field(default_factory=list)  # goes into the verdict

    @classmethod
    def of(
        cls, server: Server, noise: float | None, measured: dict[str, Any], not_judged: list[str]
    ) -> "Oracle":
        """Return the server's oracle. ``noise`` is what the reference measured, if there is one."""
        has_experts = any(worker["experts"] for worker in server.workers or server.evidence())
        precision = server.backend.precision(server.case)
        rounds = precision != "float32" or rounds_activations(server.case)
        believed = believed_noise(noise_range(server.case, precision), noise)
        return cls(believed, measured, has_experts and rounds, not_judged)

    def gap(self, seen: Sequence[float], expected: Sequence[float]) -> Gap:
        return Gap.between(seen, expected, self.noise, self.reroutes)

    def require_close(self, gap: Gap, subject: str, against: str, advice: str) -> None:
        self.measured[subject] = gap.record()
        require(gap.within_noise, f"Logprobs of {subject} differ from {against} by {gap}. {advice}")

    def require_consistent(
        self, client: Client, answers: Sequence[Answer], subject: str, advice: str
    ) -> None:
        """Generated tokens must score the same when they are sent back as a prompt. Needs no reference."""
        for rank in dict.fromkeys(answer.rank for answer in answers):
            own = [answer for answer in answers if answer.rank == rank]
            client.remember([answer.sequence for answer in own], rank)
            forced = [client.rescore(answer) for answer in own]
            seen = [answer.logprobs for answer in own]
            gap = self.gap(_joined(seen), _joined(forced))
            first_tokens = self.gap([one[0] for one in seen], [one[0] for one in forced])
            where = "The first token agrees, so decode steps look wrong. " * first_tokens.within_noise
            against = "a teacher-forced pass over the same tokens"
            self.require_close(gap, subject + on_rank(rank), against, where + advice)


def on_rank(rank: Rank) -> str:
    return "" if rank is None else f" on DP rank {rank}"


def _joined(lists: Sequence[Sequence[float]]) -> list[float]:
    return [value for values in lists for value in values]
