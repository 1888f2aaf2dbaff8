"""What the checks of several features ask of a server."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from harness.checks.workloads import Workloads
from harness.services.threads import at_once

T = TypeVar("T")
U = TypeVar("U")

NO_EFFECT = 1e-4  # the same request alone repeats its logprobs more closely than this

# A checkpoint's generation_config.json would set these otherwise.
PLAIN_SAMPLING = {"temperature": 0, "top_p": 1, "repetition_penalty": 1}


def beside(first: Callable[[], U], calls: Sequence[Callable[[], T]]) -> tuple[U, list[T]]:
    """Like `at_once`, with one more call whose result is of another kind."""
    results: list[Any] = at_once([first, *calls])
    return results[0], results[1:]


def is_left_out(workloads: Workloads, measured: dict[str, Any], feature: str) -> bool:
    """Return whether the release lacks a feature of releases.yaml, and note it in ``measured`` if so."""
    if not workloads.server.engine.lacks(feature):
        return False
    measured[feature] = "left out: this release does not have it"
    return True
