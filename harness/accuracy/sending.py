"""Sends a task's items to a server, many at once, and has lm-eval grade the answers."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from harness.accuracy.client import LmEvalClient
from harness.accuracy.comparison import Answer
from harness.accuracy.gate import shuffled
from harness.accuracy.plan import TaskPlan

_PROMPT_SHOWN = 200  # characters, from its end


def every_item() -> float:
    return math.inf


@contextmanager
def evaluate_items(
    plan: TaskPlan, client: LmEvalClient, wanted: Callable[[], float]
) -> Iterator[Iterator[Answer]]:
    """Yield the graded answers in the one fixed order. ``wanted`` says how many more the caller may read.

    Short answers finish first and are more often right, so the order of arrival would bias a verdict.
    Leaving early waits until the server is idle, so few items should be under way by then.
    """
    order = shuffled(plan.info.items)
    futures: list[Future[Answer]] = []

    def evaluate(index: int) -> Answer:
        doc = plan.lm_eval.doc(index)
        responses = client.send(doc, requests)
        return Answer(
            index=index,
            name=doc.name,
            prompt=doc.requests[0].text[-_PROMPT_SHOWN:],
            target=doc.target[-_PROMPT_SHOWN:],
            responses=responses,
            scores=plan.lm_eval.grade(index, responses),
        )

    def in_order() -> Iterator[Answer]:
        running: set[Future[Answer]] = set()
        for position in range(len(order)):
            end = min(len(order), position + max(1, wanted()))
            while position == len(futures) or not futures[position].done():
                while len(futures) < end and len(running) < plan.task.concurrency:
                    futures.append(docs.submit(evaluate, order[len(futures)]))
                    running.add(futures[-1])
                running = wait(running, return_when=FIRST_COMPLETED).not_done
            yield futures[position].result()

    # Two pools, so that a few items with many repeats still keep the server busy.
    docs = ThreadPoolExecutor(plan.task.concurrency)
    requests = ThreadPoolExecutor(plan.task.concurrency)
    try:
        yield in_order()
        for future in futures:
            future.result()  # a request that failed after the verdict is still an error
    finally:
        docs.shutdown(wait=False, cancel_futures=True)
        requests.shutdown(wait=False, cancel_futures=True)
