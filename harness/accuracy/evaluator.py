"""Scores a case's tasks on its server, and records or judges them."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from weakref import WeakKeyDictionary

from harness.accuracy.baselines import FORMAT, Baseline, Metric
from harness.accuracy.client import LmEvalClient
from harness.accuracy.comparison import (
    Answer,
    Comparison,
    against_published,
    evaluate_items,
    measure,
    whole_task,
    wrong_answers,
)
from harness.accuracy.plan import AccuracyConfig, TaskPlan, plan_task, runnable_tasks, stale
from harness.accuracy.score import Against, Score
from harness.backends.base import Progress
from harness.files import write_atomically
from harness.server.server import Server

_REPORT_SECONDS = 10

# What each server has answered, by baseline, kept from one of its checks to the next.
_answered: WeakKeyDictionary[Server, dict[Path, list[Answer]]] = WeakKeyDictionary()


class AccuracyEvaluator:
    def __init__(
        self, server: Server, config: AccuracyConfig, progress: Progress, scores: list[Score]
    ) -> None:
        self.plans = [plan_task(server.case, task, config) for task in runnable_tasks(server.case, config)]
        self.config = config
        self._server = server
        self._client = LmEvalClient(server)
        self._progress = progress
        self._scores = scores
        self._answered = _answered.setdefault(server, {})

    def check(self) -> None:
        """Asserts that no task scores worse than its baseline. While recording, measures them instead."""
        for plan in self.plans:
            if self.config.recording:
                self._record(plan)
            elif plan.baseline:
                if self._tokenizer(plan) != plan.baseline.tokenizer:
                    raise stale(plan, "tokenizer or chat template", self.config)
                self._compare(plan, plan.baseline.metrics, "baseline")
            else:
                self._compare_with_published(plan)

    @contextmanager
    def assert_no_drop(self) -> Iterator[None]:
        """Asserts that no task scores worse after the block, in which the server sleeps and wakes."""
        before = [self._known_scores(plan) for plan in self.plans]
        yield
        for plan, metrics in zip(self.plans, before, strict=True):
            self._compare(plan, metrics, "before sleep")

    def _known_scores(self, plan: TaskPlan) -> Mapping[str, Metric]:
        """This server's own scores, with the baseline's for the items that it was not asked.

        A server agrees with itself more than with a baseline, so a gate on these clears sooner.
        """
        answers = self._answered.get(plan.key.path, [])
        stored = plan.baseline.metrics if plan.baseline else {}
        if len(answers) < plan.info.items:
            if stored and all(metric.items for metric in stored.values()):
                return {name: _overlaid(name, metric, answers) for name, metric in stored.items()}
            answers = self._evaluate(plan)
        return measure(plan.lm_eval, answers)

    def _compare(self, plan: TaskPlan, baseline: Mapping[str, Metric], against: Against) -> None:
        comparison = Comparison(plan.task, baseline, against, plan.info.items)
        answers = self._evaluate(plan, comparison)
        scores = comparison.scores(measure(plan.lm_eval, answers) if comparison.needs_every_item else {})
        file = self._keep(plan, answers, scores, "-woken" * (against == "before sleep"))
        if failed := [score for score in scores if not score.passed]:
            flips = comparison.flips(failed[0].metric)
            source = [f"Baseline: {plan.baseline_file}"] * (against == "baseline")
            _fail(failed, "Answers that were right before", flips, [*source, f"All answers: {file}"])

    def _compare_with_published(self, plan: TaskPlan) -> None:
        task, answers = plan.task, self._evaluate(plan)
        assert task.published
        measured = measure(plan.lm_eval, answers)
        scores = [against_published(task, name, measured, len(answers)) for name in task.published.scores]
        file = self._keep(plan, answers, scores)
        if failed := [score for score in scores if not score.passed]:
            notes = [f"Published in: {task.published.source}", f"All answers: {file}"]
            _fail(failed, "Some wrong answers", wrong_answers(failed[0].metric, answers), notes)

    def _record(self, plan: TaskPlan) -> None:
        task, case, answers = plan.task, self._server.case, self._evaluate(plan)
        provenance = {
            "date": time.strftime("%Y-%m-%d", time.gmtime()),
            "case": case.id,
            "weights": case.model.source or f"generated {case.model.generated}",
            "lm-eval": plan.info.lm_eval_version,
        }
        baseline = Baseline(
            format=FORMAT,
            key=plan.key,
            recorded=provenance | self.config.versions,
            prompts=plan.info.fingerprint,
            tokenizer=self._tokenizer(plan),
            metrics=measure(plan.lm_eval, answers),
        )
        candidate = Path("recorded", plan.key.path)
        baseline.save(self._server.folder / candidate)
        published = task.published.scores if task.published else {}
        scores = [
            Score(
                **whole_task(task, name, metric.score, len(answers)),
                baseline=published.get(name),
                against="published" if name in published else None,
                passed=True,
                recorded=str(candidate),
            )
            for name, metric in baseline.metrics.items()
        ]
        self._keep(plan, answers, scores)

    def _evaluate(self, plan: TaskPlan, comparison: Comparison | None = None) -> list[Answer]:
        task, items = plan.task, plan.info.items
        answers, reported = [], time.monotonic()
        with evaluate_items(plan.lm_eval, self._client, items, task.concurrency) as arriving:
            for answer in arriving:
                answers.append(answer)
                if comparison:
                    comparison.add(answer)
                    if comparison.settled and not (self.config.every_item or comparison.needs_every_item):
                        break
                if time.monotonic() > reported + _REPORT_SECONDS:
                    reported = time.monotonic()
                    self._progress(f"{task.name}: {len(answers):,} of at most {items:,} items")
        self._answered[plan.key.path] = answers
        return answers

    def _tokenizer(self, plan: TaskPlan) -> str:
        prompt = plan.lm_eval.doc(0).requests[0].prompt
        return self._client.tokenizer_fingerprint(plan.info.sample, prompt)

    def _keep(self, plan: TaskPlan, answers: Sequence[Answer], scores: list[Score], suffix: str = "") -> Path:
        name = f"answers-{plan.key.path.stem}{suffix}.jsonl"
        lines = (json.dumps(asdict(answer), ensure_ascii=False) + "\n" for answer in answers)
        write_atomically(self._server.folder / name, "".join(lines))
        for score in scores:
            self._scores.append(score.model_copy(update={"answers": name}))
            self._progress(str(score))
        return self._server.folder / name


def _overlaid(name: str, metric: Metric, answers: Sequence[Answer]) -> Metric:
    own = {answer.index: answer.scores.get(name) for answer in answers}
    items = [own.get(index, stored) for index, stored in enumerate(metric.items or [])]
    return Metric(score=fmean(item for item in items if item is not None), items=items)


def _fail(failed: Sequence[Score], heading: str, examples: Sequence[str], notes: Sequence[str]) -> None:
    lines = [f"Accuracy dropped. {score}." for score in failed]
    raise AssertionError("\n".join([*lines, *([f"{heading}:", *examples] if examples else []), *notes]))
