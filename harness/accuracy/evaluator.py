"""Scores a case's tasks on its server, and records or judges them."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from weakref import WeakKeyDictionary

from harness.accuracy.baselines import FORMAT, Baseline, Metric
from harness.accuracy.client import LmEvalClient
from harness.accuracy.comparison import (
    Answer,
    Comparison,
    compare_with_published,
    compute_metrics,
    describe_drop,
    score_of_all_items,
)
from harness.accuracy.lm_eval_proxy import DatasetUnavailable
from harness.accuracy.plan import AccuracyConfig, TaskPlan, plan_task, select_tasks, stale_baseline_error
from harness.accuracy.score import Against, Score
from harness.accuracy.sending import evaluate_items, every_item
from harness.errors import Findings, HarnessError
from harness.files import write_atomically
from harness.services.errors import ServerFault
from harness.services.server import Server
from harness.terminal import Progress

_REPORT_SECONDS = 10

TaskMetrics = dict[Path, dict[str, Metric]]  # by the path of a task's key

# What each server has answered, by baseline, kept from one of its checks to the next.
_answered: WeakKeyDictionary[Server, dict[Path, list[Answer]]] = WeakKeyDictionary()


class AccuracyEvaluator:
    """The `accuracy` fixture. It adds to `scores` and `not_judged`, which go into the check's record."""

    def __init__(
        self,
        server: Server,
        config: AccuracyConfig,
        progress: Progress,
        scores: list[Score],
        not_judged: list[str],
        other_build: Callable[[], TaskMetrics] = dict,
    ) -> None:
        self.config = config
        self.plans: list[TaskPlan] = []
        self._server = server
        self._progress = progress
        self._scores = scores
        self._not_judged = not_judged
        self._other_build = other_build
        self._answered = _answered.setdefault(server, {})
        self._unavailable: list[tuple[str, str]] = []  # a task's name, and why it has no data
        runnable, self._skipped = select_tasks(server.case, config)
        for task in runnable:
            try:
                self.plans.append(plan_task(server.case, task, config))
            except DatasetUnavailable as error:
                self._unavailable.append((task.name, str(error)))

    @property
    def awaits_baselines(self) -> bool:
        """Return whether every task is optional and has no baseline yet."""
        return not self.plans and not self._unavailable

    def check(self) -> None:
        """Fail if a task scores worse than its baseline. While recording, measure the tasks instead."""
        self._note_tasks_left_out()
        self._judge_all(self._check_task, [why for _, why in self._unavailable])

    def measure(self) -> TaskMetrics:
        """Return every item's score, for a comparison with another server."""
        return {plan.key.path: compute_metrics(plan, self._evaluate(plan)) for plan in self.plans}

    @contextmanager
    def assert_no_drop(self) -> Iterator[None]:
        """Fail if a task scores worse after this block, in which the server sleeps and wakes."""
        self._note_tasks_left_out()
        before = {plan.key.path: self._scores_so_far(plan) for plan in self.plans}
        yield
        self._judge_all(lambda plan: self._compare(plan, before[plan.key.path], "before sleep"), [])

    def _note_tasks_left_out(self) -> None:
        for task in self._skipped:
            self._note(task.name, "no baseline")
        for name, _ in self._unavailable:
            self._note(name, "no dataset")

    def _note(self, task_name: str, reason: str) -> None:
        phrase = f"task {task_name}: {reason}"
        if phrase not in self._not_judged:
            self._not_judged.append(phrase)

    def _judge_all(self, judge: Callable[[TaskPlan], list[str]], errors: list[str]) -> None:
        """Judge every task before raising, so that a waiver for one cannot hide another."""
        findings = []
        for plan in self.plans:
            try:
                findings += judge(plan)
            except ServerFault:
                raise
            except AssertionError as failure:  # the engine's fault, such as NaN logprobs
                findings.append(str(failure))
            except HarnessError as error:
                errors.append(str(error))
        if findings:
            raise Findings(findings + errors)
        if errors:
            raise HarnessError("\n".join(errors))

    def _check_task(self, plan: TaskPlan) -> list[str]:
        """Return a message for each of the task's metrics that fell."""
        if self.config.recording:
            self._record(plan)
            return []
        if self.config.against_build:
            theirs = self._other_build().get(plan.key.path)
            if theirs is None:
                raise HarnessError(
                    f"The other build was not scored on {plan.task.name}: its data did not load."
                )
            return self._compare(plan, theirs, "other build")
        if plan.baseline is None:
            return self._compare_with_published(plan)
        if self._tokenizer_fingerprint(plan) != plan.baseline.tokenizer:
            raise stale_baseline_error(plan, "tokenizer or chat template", self.config)
        return self._compare(plan, plan.baseline.metrics, "baseline")

    def _scores_so_far(self, plan: TaskPlan) -> Mapping[str, Metric]:
        """Return this server's own scores, with the baseline's for the items that it did not answer.

        A server agrees with itself more than with a baseline, so a gate on these settles sooner.
        """
        answers = self._answered.get(plan.key.path, [])
        if len(answers) == plan.info.items:
            return compute_metrics(plan, answers)
        if plan.baseline is None or not all(metric.items for metric in plan.baseline.metrics.values()):
            return compute_metrics(plan, self._evaluate(plan))
        metrics = {}
        for name, metric in plan.baseline.metrics.items():
            items = list(metric.items or [])
            for answer in answers:
                items[answer.index] = answer.scores.get(name)
            metrics[name] = Metric.from_items(items, metric.task_sizes)
        return metrics

    def _compare(self, plan: TaskPlan, baseline: Mapping[str, Metric], against: Against) -> list[str]:
        comparison = Comparison(plan, baseline, against)
        answers = self._evaluate(plan, comparison)
        scores = comparison.scores()
        for reason in comparison.not_judged(scores):
            self._note(plan.task.name, reason)
        if against == "baseline":
            notes = [f"Baseline: {plan.baseline_file}", f"All answers: {self._save(plan, answers, scores)}"]
        elif against == "other build":
            notes = [f"All answers: {self._save(plan, answers, scores)}"]
        else:
            notes = [f"All answers: {self._save(plan, answers, scores, '-woken')}"]
        findings = []
        for score in scores:
            if not score.passed:
                lost = comparison.lost_answers(score.metric)
                findings.append(describe_drop(score, "Answers that were right before", lost, notes))
        return findings

    def _compare_with_published(self, plan: TaskPlan) -> list[str]:
        task = plan.task
        assert task.published
        answers = self._evaluate(plan)
        metrics = compute_metrics(plan, answers)
        scores = []
        for name, published in task.published.scores.items():
            scores.append(compare_with_published(plan, name, published, metrics))
        notes = [
            f"Published in: {task.published.source}",
            f"All answers: {self._save(plan, answers, scores)}",
        ]
        findings = []
        for score in scores:
            if not score.passed:
                wrong = [answer for answer in answers if answer.scores.get(score.metric) == 0]
                findings.append(describe_drop(score, "Some wrong answers", wrong, notes))
            elif score.smallest_drop is None or score.smallest_drop > task.drop:
                self._note(task.name, f"a published score cannot show a drop of {task.drop:g}")
        return findings

    def _record(self, plan: TaskPlan) -> None:
        case = self._server.case
        answers = self._evaluate(plan)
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
            tokenizer=self._tokenizer_fingerprint(plan),
            add_bos_token=plan.add_bos_token,
            metrics=compute_metrics(plan, answers),
        )
        candidate = Path("recorded", plan.key.path)
        baseline.save(self._server.folder / candidate)
        scores = []
        for name, metric in baseline.metrics.items():
            score = score_of_all_items(plan, name, metric.score)
            score.recorded = str(candidate)
            if plan.task.published and name in plan.task.published.scores:
                score.baseline = plan.task.published.scores[name]
                score.against = "published"
            scores.append(score)
        self._save(plan, answers, scores)

    def _evaluate(self, plan: TaskPlan, comparison: Comparison | None = None) -> list[Answer]:
        """Return the server's answers: to every item, or to as many as the comparison needs."""
        answers = []
        reported = time.monotonic()
        wanted = every_item
        if comparison and not self.config.every_item:
            wanted = comparison.items_to_pass
        with evaluate_items(plan, self._client(plan), wanted) as arriving:
            for answer in arriving:
                answers.append(answer)
                if comparison:
                    comparison.add(answer)
                    if comparison.settled and not self.config.every_item:
                        break
                if time.monotonic() > reported + _REPORT_SECONDS:
                    reported = time.monotonic()
                    self._progress(f"{plan.task.name}: {len(answers):,} of at most {plan.info.items:,} items")
        self._answered[plan.key.path] = answers
        return answers

    def _client(self, plan: TaskPlan) -> LmEvalClient:
        return LmEvalClient(
            self._server, add_bos_token=plan.add_bos_token, think_end_token=plan.task.think_end_token
        )

    def _tokenizer_fingerprint(self, plan: TaskPlan) -> str:
        prompt = plan.lm_eval.doc(0).requests[0].prompt
        return self._client(plan).tokenizer_fingerprint(plan.info.sample, prompt)

    def _save(self, plan: TaskPlan, answers: Sequence[Answer], scores: list[Score], suffix: str = "") -> Path:
        """Keep the scores, write the answers to a file, and return its path."""
        name = f"answers-{plan.key.path.stem}{suffix}.jsonl"
        lines = [json.dumps(asdict(answer), ensure_ascii=False) + "\n" for answer in answers]
        write_atomically(self._server.folder / name, "".join(lines))
        for score in scores:
            self._scores.append(score.model_copy(update={"answers": name}))
            self._progress(str(score))
        return self._server.folder / name
