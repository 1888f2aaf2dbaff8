"""The three rules that judge a task's metrics, and the words for a failure."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from harness.accuracy.baselines import Metric
from harness.accuracy.client import LmEvalClient
from harness.accuracy.gate import SEEN_Z, STANDARD_ERRORS, Gate, shuffled
from harness.accuracy.lm_eval_proxy import LmEvalProxy, Response
from harness.accuracy.score import Against, Score
from harness.errors import HarnessError, suggestion
from harness.matrix.tasks import Task

PROMPT_SHOWN = 200  # characters, from its end


@dataclass(frozen=True)
class Answer:
    index: int
    name: str
    prompt: str
    target: str
    responses: list[Response]
    scores: dict[str, float]


@contextmanager
def evaluate_items(
    lm_eval: LmEvalProxy, client: LmEvalClient, items: int, concurrency: int
) -> Iterator[Iterator[Answer]]:
    """Leaving early drops the questions not yet sent, and waits until the server is idle.

    Short answers finish first and are more often right, so the order of arrival would bias a verdict.
    """

    def answer(index: int) -> Answer:
        doc = lm_eval.doc(index)
        responses = client.send(doc)
        prompt, target = doc.requests[0].text[-PROMPT_SHOWN:], doc.target[-PROMPT_SHOWN:]
        return Answer(index, doc.name, prompt, target, responses, lm_eval.grade(index, responses))

    pool = ThreadPoolExecutor(concurrency)
    try:
        futures = [pool.submit(answer, index) for index in shuffled(items)]
        yield (future.result() for future in futures)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    for future in futures:
        if not future.cancelled():
            future.result()  # a request that failed after the verdict is still an error


def measure(lm_eval: LmEvalProxy, answers: Sequence[Answer]) -> dict[str, Metric]:
    """Every metric, from the answers to every item."""
    by_metric: dict[str, dict[int, float]] = defaultdict(dict)
    for answer in answers:
        for name, score in answer.scores.items():
            by_metric[name][answer.index] = score
    metrics = {}
    for name, scores in by_metric.items():
        pairable = all(0 <= score <= 1 for score in scores.values())
        items = [scores.get(index) for index in range(len(answers))] if pairable else None
        metrics[name] = Metric(score=_rounded(name, fmean(scores.values())), items=items)
    for name, total in lm_eval.aggregate({answer.index: answer.responses for answer in answers}).items():
        metrics[name] = Metric(score=_rounded(name, total.score), higher_is_better=total.higher_is_better)
    if not metrics:
        raise HarnessError("the task has no metric that is a number.")
    return metrics


def _rounded(name: str, score: float) -> float:
    if not math.isfinite(score):
        raise HarnessError(f"lm-eval's {name} came to {score}, which cannot be judged.")
    return float(f"{score:.6g}")


FLIPS_SHOWN = 5


class Comparison:
    """Holds answers against a baseline: item by item where a metric allows, else within a tolerance."""

    def __init__(self, task: Task, baseline: Mapping[str, Metric], against: Against, items: int) -> None:
        self._task = task
        self._baseline = baseline
        self._against = against
        self._items = items
        self._expected = {name: metric.scored for name, metric in baseline.items() if metric.items}
        self._gates = {name: Gate(len(scored), task.drop) for name, scored in self._expected.items()}
        self._answers: list[Answer] = []

    @property
    def needs_every_item(self) -> bool:
        return len(self._gates) < len(self._baseline)

    @property
    def settled(self) -> bool:
        gates = self._gates.values()
        return any(gate.failed for gate in gates) or all(gate.cleared for gate in gates)

    def add(self, answer: Answer) -> None:
        self._answers.append(answer)
        for name, expected in self._expected.items():
            if answer.index in expected:
                if not 0 <= answer.scores.get(name, math.nan) <= 1:
                    raise HarnessError(f"{answer.name} has no {name} from 0 to 1 to pair with its baseline.")
                self._gates[name].add(expected[answer.index], answer.scores[name])

    def scores(self, measured: Mapping[str, Metric]) -> list[Score]:
        """``measured`` is needed only if every item is."""
        # When one metric of a group fails early, another may not have met an item yet.
        paired = [
            Score(task=self._task.name, metric=name, against=self._against, **asdict(gate.verdict()))
            for name, gate in self._gates.items()
            if gate.items_used
        ]
        return paired + [
            self._tolerated(name, measured) for name in self._baseline if name not in self._gates
        ]

    def flips(self, metric: str) -> list[str]:
        """The first answers that lost score, as lines to show."""
        expected = self._expected.get(metric, {})
        lost = [each for each in self._answers if each.scores.get(metric, 1) < expected.get(each.index, 0)]
        return [line for answer in lost[:FLIPS_SHOWN] for line in show(answer)]

    def _tolerated(self, name: str, measured: Mapping[str, Metric]) -> Score:
        baseline, score = self._baseline[name], _named(name, measured).score
        margin = self._task.tolerance * abs(baseline.score)
        sign = 1 if baseline.higher_is_better else -1
        return Score(
            **whole_task(self._task, name, score, self._items),
            baseline=baseline.score,
            against=self._against,
            threshold=baseline.score - sign * margin,
            smallest_drop=margin,
            passed=sign * (baseline.score - score) <= margin,
        )


def against_published(task: Task, name: str, measured: Mapping[str, Metric], items: int) -> Score:
    """Nothing says which items the publisher got right, so the two scores count as independent."""
    assert task.published
    published, score = task.published.scores[name], _named(name, measured).score
    if not 0 <= score <= 1:
        raise HarnessError(f"{name} came to {score}; only a share of items can be held to a published score.")
    error = math.sqrt((published * (1 - published) + score * (1 - score)) / items)
    threshold = published - STANDARD_ERRORS * error
    return Score(
        **whole_task(task, name, score, items),
        baseline=published,
        against="published",
        threshold=threshold,
        interval=(score - published - 1.96 * error, score - published + 1.96 * error),
        smallest_drop=(STANDARD_ERRORS + SEEN_Z) * error,
        passed=score >= threshold,
    )


def whole_task(task: Task, metric: str, score: float, items: int) -> dict[str, Any]:
    return {"task": task.name, "metric": metric, "score": score, "items_used": items, "items_total": items}


def wrong_answers(metric: str, answers: Sequence[Answer]) -> list[str]:
    wrong = [answer for answer in answers if answer.scores.get(metric) == 0]
    return [line for answer in wrong[:FLIPS_SHOWN] for line in show(answer)]


def show(answer: Answer) -> list[str]:
    given = answer.responses[0] if len(answer.responses) == 1 else answer.responses
    return [
        f"  {answer.name}: {answer.prompt!r}",
        f"    expected {answer.target!r}",
        f"    answered {_shortened(repr(given))}",
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:145]} ... {text[-150:]}"


def _named(name: str, measured: Mapping[str, Metric]) -> Metric:
    if name not in measured:
        raise HarnessError(f"the task has no metric '{name}'. {suggestion(name, measured)}")
    return measured[name]
