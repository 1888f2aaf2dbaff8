"""What rank 0 sends to the other ranks, and how their results become one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any


class Failure(Exception):
    """Its arguments are an HTTP status and a message."""


@dataclass(frozen=True)
class Generation:
    prompts: list[dict[str, Any]]
    sampling: Any
    dp_rank: int

    def merge(self, by_rank: Sequence[Any]) -> Any:
        """Each rank of a replica samples for itself, and a trainer relies on their agreeing."""
        answers = {rank: outputs for rank, outputs in enumerate(by_rank) if outputs is not None}
        tokens = {}
        for rank, outputs in answers.items():
            tokens[rank] = [list(answer.token_ids) for output in outputs for answer in output.outputs]
        first = min(answers)
        for rank in answers:
            if tokens[rank] != tokens[first]:
                raise Failure(500, f"rank {first} generated {tokens[first]}, but rank {rank} {tokens[rank]}")
        return answers[first]


@dataclass(frozen=True)
class Control:
    method: str  # of the LLM
    arguments: dict[str, Any]

    def apply(self, llm: Any) -> Any:
        return attrgetter(self.method)(llm)(**self.arguments)

    def merge(self, by_rank: Sequence[Any]) -> Any:
        for result in by_rank:
            if isinstance(result, Failure):
                raise result
        return by_rank
