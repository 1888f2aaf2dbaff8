"""Finds empty, looping and garbled answers. Pruned and random models give some, so rates are compared."""

import re
from collections.abc import Callable, Sequence
from typing import Protocol

# The share of the answers by which one kind may exceed the reference's. In bfloat16 a healthy server's
# answers differ from the reference's, so a few more or fewer are of each kind.
_SLACK = 1 / 3


class GeneratedText(Protocol):
    """A server's answer, or a reference's."""

    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def text(self) -> str: ...


def _loops(sample: GeneratedText) -> bool:
    tail = sample.tokens[-6:]
    return len(tail) == 6 and any(tail[period:] == tail[:-period] for period in (1, 2, 3))


_KINDS: dict[str, Callable[[GeneratedText], object]] = {
    "empty": lambda sample: not sample.text.strip(),
    "looping": _loops,
    "garbled": lambda sample: re.search(r"[\x00-\x08\x0e-\x1f\ufffd]", sample.text),
}


def count_degenerate(samples: Sequence[GeneratedText], reference: Sequence[GeneratedText]) -> dict[str, str]:
    """Return the count of each kind beside the reference's, in words. Both answer the same prompts."""
    counts = {}
    for kind, matches in _KINDS.items():
        seen = list(filter(matches, samples))
        expected = list(filter(matches, reference))
        counts[kind] = f"{len(seen)} of {len(samples)}; the reference has {len(expected)}"
    return counts


def find_excess(samples: Sequence[GeneratedText], reference: Sequence[GeneratedText]) -> str:
    """Return words for the first kind that is much more common than in the reference, or ""."""
    counts = count_degenerate(samples, reference)
    for kind, matches in _KINDS.items():
        seen = list(filter(matches, samples))
        expected = list(filter(matches, reference))
        if len(seen) - len(expected) > _SLACK * len(samples):
            return f"{kind}: {counts[kind]}. They read {[sample.text for sample in seen[:3]]}"
    return ""
