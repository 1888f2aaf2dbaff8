"""The steps of `Runner.prepare`. Work that cases share is done once, and so is a step that fails."""

import logging
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import get_args

from harness.accuracy.lm_eval_proxy import DatasetUnavailable, running_lm_eval
from harness.accuracy.plan import plan_task, select_tasks
from harness.cards.leases import HostLock
from harness.config import RunConfig
from harness.engines.companions import fetch_companions
from harness.engines.engine import Engine
from harness.errors import Finding, HarnessError
from harness.lint.files import findings_by_case
from harness.matrix.case import Case
from harness.matrix.catalog import confirm_dtype
from harness.references.choice import References
from harness.selection import REFERENCE, SPEED_BASELINES, TASKS
from harness.speed.baselines import Kind
from harness.speed.evaluator import load_baseline
from harness.terminal import printable

logger = logging.getLogger(__name__)


def require_live_settings(findings: Sequence[Finding]) -> None:
    """Raise HarnessError if `lint` found a setting of a case that the engine would not read."""
    if findings:
        raise HarnessError("\n".join(f"{finding.place}: {finding.message}" for finding in findings))


def complete_model(case: Case, weights: Path, engine: Engine) -> None:
    """Confirm that the weights have the planned dtype, and fetch the adapters and the draft model."""
    confirm_dtype(case, weights)
    fetch_companions(case, weights, engine)


class Preparation(ExitStack):
    """Readies the engine, models and tasks of a run. Closing it ends lm-eval's process."""

    def __init__(self, config: RunConfig, engine: Engine, references: References, lock: HostLock) -> None:
        super().__init__()
        self._config = config
        self._engine = engine
        self._references = references
        self._lock = lock
        self._unavailable: dict[str, HarnessError] = {}  # by the model's source
        self._loaded_tasks: set[str] = set()

    def check_engines(self, other: Engine | None) -> None:
        """Raise HarnessError if no case could be judged here."""
        if sys.flags.optimize:
            raise HarnessError("Python runs with -O or PYTHONOPTIMIZE, which would turn every check off.")
        self._lock.share("the run")
        self._engine.prepare(logger.info)
        if other:
            try:
                other.prepare(logger.info)
            except HarnessError as error:
                raise HarnessError(f"--against {self._config.option.against}: {error}") from None

    def prepare_cases(self, needs: Mapping[Case, Collection[str]]) -> dict[str, str]:
        """Return, by case ID, why a case cannot run. Such a problem fails that case alone."""
        self._findings = findings_by_case(self._engine, list(needs))
        problems = {}
        for case in needs:
            self._lock.share(case.id)
            try:
                self._prepare(case, needs[case])
            except HarnessError as error:
                problems[case.id] = printable(str(error))
            self._lock.release()  # so that another run's timed check gets its turn
        return problems

    def _prepare(self, case: Case, needs: Collection[str]) -> None:
        require_live_settings(self._findings.get(case.id, []))
        self.fetch_model(case)
        if TASKS in needs:
            self.load_tasks(case)
        if SPEED_BASELINES in needs:
            for kind in get_args(Kind):
                load_baseline(kind, case, self._config.speed(case, self._engine))
        if REFERENCE in needs:
            self._references.prepare(case)

    def fetch_model(self, case: Case) -> None:
        """Download or generate the weights, unless that has failed for another case."""
        source = case.model.source or case.model_name
        if source in self._unavailable:
            raise self._unavailable[source]
        try:
            folder = self._engine.fetch_model(case, logger.info)
        except HarnessError as error:
            self._unavailable[source] = error
            raise
        complete_model(case, folder, self._engine)

    def load_tasks(self, case: Case) -> None:
        """Load the model's tasks, and confirm that each can be compared with its baseline."""
        if not case.model.tasks:
            return
        config = self._config.accuracy(case, self._engine)
        runnable, _ = select_tasks(case, config)
        for task in runnable:
            if not self._loaded_tasks:
                self.enter_context(running_lm_eval(self._config.folder))
            if task.name not in self._loaded_tasks:
                self._loaded_tasks.add(task.name)
                logger.info("loading the task %s", task.name)
            with suppress(DatasetUnavailable):  # the accuracy check reports it, and the others still run
                plan_task(case, task, config)
