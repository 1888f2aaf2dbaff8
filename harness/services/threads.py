"""Makes calls to a server at the same time."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_MOST_AT_ONCE = 256

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = _MOST_AT_ONCE
) -> list[Result]:
    """Return the function's result for each item. After an error, the items not yet begun are dropped."""
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # stopping the server ends the requests under way


def at_once(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """Make the calls at the same time, and return their results in order."""
    return in_threads(lambda call: call(), calls)
