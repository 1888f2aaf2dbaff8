"""Turns graded answers into metrics, and compares them with a baseline or a published score."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from harness.accuracy.baselines import Metric, mean_of_items
from harness.accuracy.gate import SEEN_Z, Power
from harness.accuracy.lm_eval_proxy import Response
from harness.accuracy.plan import TaskPlan
from harness.accuracy.score import Against, Score
from harness.errors import HarnessError, suggestion

STANDARD_ERRORS = 3  # how far a score may be below a published one
ANSWERS_SHOWN = 5


@dataclass(frozen=True)
class Answer:
    """One item's responses and scores: a line of `answers-*.jsonl`."""

    index: int
    name: str
    prompt: str
    target: str
    responses: list[Response]
    scores: dict[str, float]


def compute_metrics(plan: TaskPlan, answers: Sequence[Answer]) -> dict[str, Metric]:
    """Return every metric, given the answers to every item."""
    by_metric: dict[str, list[float | None]] = defaultdict(lambda: [None] * len(answers))
    for answer in answers:
        for name, score in answer.scores.items():
            by_metric[name][answer.index] = score
    metrics = {}
    for name, items in by_metric.items():
        task_sizes = plan.info.task_sizes(name)
        if all(item is None or 0 <= item <= 1 for item in items):
            metrics[name] = Metric.from_items(items, task_sizes)
        else:
            metrics[name] = Metric(score=_rounded(name, mean_of_items(items, task_sizes)))
    responses = {answer.index: answer.responses for answer in answers}
    for name, total in plan.lm_eval.aggregate(responses).items():
        metrics[name] = Metric(score=_rounded(name, total.score), higher_is_better=total.higher_is_better)
    if not metrics:
        raise HarnessError(f"{plan.task.name} has no metric that is a number.")
    return metrics


class Comparison:
    """Compares answers with a baseline: item by item where a metric allows, else within a tolerance."""

    def __init__(self, plan: TaskPlan, baseline: Mapping[str, Metric], against: Against) -> None:
        self._plan = plan
        self._task = plan.task
        self._baseline = baseline
        self._against = against
        self._answers: list[Answer] = []
        self._gates = {}
        for name, metric in baseline.items():
            if metric.items:
                self._gates[name] = metric.gate(plan.task.drop, plan.task.repeats)

    @property
    def settled(self) -> bool:
        """Return whether every metric has its verdict. One that failed must not hide another."""
        return self._all_paired and all(gate.settled for gate in self._gates.values())

    def items_to_pass(self) -> float:
        """Estimate how many more items are worth sending."""
        if not self._all_paired:
            return math.inf
        items = self._plan.info.items  # some may lack a metric
        return max(gate.items_to_pass() * items / len(gate.baseline) for gate in self._gates.values())

    def add(self, answer: Answer) -> None:
        self._answers.append(answer)
        for name, gate in self._gates.items():
            if answer.index not in gate.baseline:
                continue
            if not 0 <= answer.scores.get(name, math.nan) <= 1:
                raise HarnessError(f"{answer.name} has no {name} from 0 to 1 to pair with its baseline.")
            gate.add(answer.index, answer.scores[name])

    def scores(self) -> list[Score]:
        """Return a judged score for each metric of the baseline."""
        task, scores = self._task, []
        for name, gate in self._gates.items():
            verdict = asdict(gate.verdict())
            scores.append(
                Score(task=task.name, metric=name, against=self._against, drop=task.drop, **verdict)
            )
        if not self._all_paired:
            measured = compute_metrics(self._plan, self._answers)
            for name in self._baseline:
                if name not in self._gates:
                    scores.append(self._within_tolerance(name, _metric_named(name, measured).score))
        return scores

    def not_judged(self, scores: Sequence[Score]) -> list[str]:
        """Return a phrase for each reason why these scores might have passed with a real drop."""
        phrases, weak = [], []
        for score in scores:
            if not score.passed:
                continue
            gate = self._gates.get(score.metric)
            if not self._baseline[score.metric].can_fall(self._task.drop):
                phrases.append(f"{score.metric} is too low to fall")
            elif gate and gate.inconclusive:
                weak.append(gate.power())
        if weak:
            weakest = max(weak, key=lambda power: power.smallest_drop() or math.inf)
            phrases.append(f"cannot see a drop of {self._task.drop:g} ({self._remedy(weakest)})")
        return phrases

    def lost_answers(self, metric: str) -> list[Answer]:
        """Return the answers that score less than they did."""
        if metric not in self._gates:
            return []
        lost, expected = [], self._gates[metric].baseline
        for answer in self._answers:
            if answer.index in expected and round(expected[answer.index] - answer.scores[metric], 5) > 0:
                lost.append(answer)
        return lost

    @property
    def _all_paired(self) -> bool:
        return len(self._gates) == len(self._baseline)

    def _remedy(self, power: Power) -> str:
        if self._plan.info.sampled and (repeats := power.repeats_to_see(self._task.drop)):
            return f"`repeats: {repeats}` would"
        if items := power.items_to_see(self._task.drop):
            return f"about {items:,} items would"
        return "raise `drop`"

    def _within_tolerance(self, name: str, measured: float) -> Score:
        baseline = self._baseline[name]
        margin = self._task.tolerance * abs(baseline.score)
        score = score_of_all_items(self._plan, name, measured)
        score.baseline = baseline.score
        score.against = self._against
        score.smallest_drop = margin
        if baseline.higher_is_better:
            score.threshold = baseline.score - margin
            score.passed = measured >= score.threshold
        else:
            score.threshold = baseline.score + margin
            score.passed = measured <= score.threshold
        return score


def compare_with_published(
    plan: TaskPlan, name: str, published: float, metrics: Mapping[str, Metric]
) -> Score:
    """Return the judged score. Nothing says which items the publisher got right, so they are not paired."""
    metric = _metric_named(name, metrics)
    measured = metric.score
    if not 0 <= measured <= 1:
        raise HarnessError(f"{name} is {measured}; a published score must be a share of the items.")
    items: float = plan.info.items
    if weights := metric.weights.values():
        items = sum(weights) ** 2 / math.hypot(*weights) ** 2
    error = math.sqrt((published * (1 - published) + measured * (1 - measured)) / items)
    change = measured - published
    score = score_of_all_items(plan, name, measured)
    score.baseline = published
    score.against = "published"
    score.threshold = published - STANDARD_ERRORS * error
    score.interval = (max(-1.0, change - 1.96 * error), min(1.0, change + 1.96 * error))
    score.passed = measured >= score.threshold
    if (smallest := (STANDARD_ERRORS + SEEN_Z) * error) <= published:
        score.smallest_drop = smallest
    return score


def score_of_all_items(plan: TaskPlan, metric: str, score: float) -> Score:
    """Return a score that is not yet compared with anything."""
    return Score(
        task=plan.task.name,
        metric=metric,
        score=score,
        items_used=plan.info.items,
        items_total=plan.info.items,
        drop=plan.task.drop,
        passed=True,
    )


def describe_drop(score: Score, heading: str, examples: Sequence[Answer], notes: Sequence[str]) -> str:
    """Return the message for one metric that fell."""
    lines = [f"Accuracy dropped. {score}."]
    if examples:
        lines.append(f"{heading}:")
    for answer in examples[:ANSWERS_SHOWN]:
        given = repr(answer.responses)
        if len(answer.responses) == 1:
            given = repr(answer.responses[0])
        if len(given) > 300:
            given = f"{given[:145]} ... {given[-150:]}"
        lines.append(f"  {answer.name}: {answer.prompt!r}")
        lines.append(f"    expected {answer.target!r}")
        lines.append(f"    answered {given}")
    return "\n".join([*lines, *notes])


def _rounded(name: str, score: float) -> float:
    if not math.isfinite(score):
        raise HarnessError(f"lm-eval's {name} is {score}, which cannot be judged.")
    return float(f"{score:.6g}")


def _metric_named(name: str, metrics: Mapping[str, Metric]) -> Metric:
    if name not in metrics:
        raise HarnessError(f"the task has no metric '{name}'. {suggestion(name, metrics)}")
    return metrics[name]
