"""A run, from top to bottom: plan, prepare, lease, launch, check and record.

pytest selects the checks and calls them. `harness.plugin` calls these stages from its hooks.
"""

import logging
import time
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial

from harness.accuracy.baselines import require_folder
from harness.config import RunConfig
from harness.engines.engine import Engine
from harness.errors import HarnessError
from harness.leasing import Leasing
from harness.matrix.case import Case
from harness.matrix.loading import load_matrices
from harness.planning.planner import Planner
from harness.preparation import Preparation
from harness.references.choice import Choice, References
from harness.results.attempt import Attempt, Failed, NotJudged, Problem, cleaner, waiver_of
from harness.results.record import CaseFacts, case_folder
from harness.results.recorder import Recorder, Update
from harness.results.waivers import Waivers, read_waivers
from harness.second_engine import SecondEngine
from harness.selection import AGAINST, REFERENCE, TASKS, Selection, plan_cases
from harness.services.deployment import MAIN, Deployment, retry_once
from harness.services.errors import ServerFault
from harness.services.server import Server
from harness.services.starter import Starter
from harness.speed.against import OtherBuild
from harness.speed.builds import Builds

logger = logging.getLogger(__name__)


class Runner:
    """The stages that all cases share. The controller and each worker have one."""

    def __init__(self, config: RunConfig, engine: Engine, starter: Starter, selection: Selection) -> None:
        self.config = config
        self.engine = engine
        self.starter = starter
        self.selection = selection
        self.problems: dict[str, str] = {}  # by case ID: why it could not be prepared
        self.cleanup = ExitStack()
        self.cleanup.callback(starter.close)
        self.leasing = self.cleanup.enter_context(Leasing(engine, config.option, selection))
        self.second: SecondEngine | None = None

    def plan(self, failed_last_time: Collection[str]) -> None:
        """Stage 1. Read the matrices, and choose the cases that this engine and host can run."""
        option = self.config.option
        if not option.record:  # after which `baseline accept` makes the folder
            require_folder(option.baselines)
        cards = self.config.count_cards(self.engine, self.starter.hosts)
        self.planner = Planner(load_matrices(option.matrix), self.engine, cards)
        self.planned = plan_cases(self.planner, option, failed_last_time, self.selection)
        self.references = References(self.planner, option.baselines, self.config.folder, option.record)
        self.waivers = Waivers(read_waivers(), self.engine)
        if option.against:
            self.second = SecondEngine(self.config, self.engine, self.starter.hosts)
            self.cleanup.callback(self.second.close)

    def prepare(self) -> Recorder:
        """Stage 2, in the controller. Do all that needs no card, and return the run's empty record."""
        preparation = Preparation(self.config, self.engine, self.references, self.leasing.lock)
        self.cleanup.enter_context(preparation).check_engines(self.second.engine if self.second else None)
        self.starter.warm_up(next(iter(self.selection.selected)))
        self.problems |= preparation.prepare_cases(self.selection.needs)
        recorder = Recorder(self.config, self.planner, self.planned, self.selection, self.waivers)
        if self.second:
            self.second.describe(recorder.record)
        return recorder


class CaseRun:
    """The stages of one case, in the process that runs it. All of the case's checks share it."""

    def __init__(self, runner: Runner, case: Case) -> None:
        self.runner = runner
        self.case = case
        self.folder = case_folder(runner.config.folder, case.id)
        self.facts = CaseFacts()
        self.choice = Choice()
        self.other: OtherBuild | None = None
        self._deployment: Deployment | None = None
        self._check = ""  # the one that is running
        self._lost: NotJudged | None = None  # set once the case has no usable server

    def begin(self, check: str) -> None:
        """Note which check runs. A rerun of the one that lost the server gets a new server."""
        logger.debug("%s: %s begins", self.case.id, check)
        self._check = check
        self.runner.leasing.lock.release()  # between two checks, another case may be timed
        if self._lost and self._lost.check == check:
            self._lost = None
            self.stop_services()
        if self._deployment and (server := self._deployment.servers.get(MAIN)):
            server.forget_errors()
        if self.case.id in self.runner.problems:
            self.launch()  # fails with that cause, whichever fixture comes first

    def launch(self) -> Server:
        """Stage 4. Return the case's server. The first call leases cards and starts the services."""
        if self._lost:
            raise self._lost.with_traceback(None)
        try:
            deployment = self._deployment or self._deploy()
            self.runner.leasing.lock.share(self.case.id)
            if MAIN not in deployment.servers:
                self.facts.log = str(self.folder.relative_to(self.runner.config.folder) / "server.log")
                with self.facts.timing("launch"):
                    retry_once(self.case, partial(self.builds.start, MAIN), self._may_retry)
        except BaseException as error:
            self._give_up(error, None)
            raise
        return deployment.servers[MAIN]

    def _deploy(self) -> Deployment:
        """Stage 3. Lease the cards, and first run on them what our server will be compared with."""
        runner, case, second = self.runner, self.case, self.runner.second
        if problem := runner.problems.get(case.id):
            raise HarnessError(problem)
        with self.facts.timing("waiting"):
            self._deployment = runner.leasing.deploy(case, self.folder)
            self.facts.cards = list(self._deployment.lease.cards)
            self.facts.started = time.time()
            runner.leasing.lock.share(case.id)
        self.builds = Builds(self._deployment, runner.starter, runner.leasing.lock)
        needs = runner.selection.needs[case]
        if REFERENCE in needs:
            with self.facts.timing("reference"):
                self.choice = runner.references.choose(case, self._deployment, runner.starter)
        if second and needs & {AGAINST, TASKS}:
            with self.facts.timing("against"):
                self.other = second.measure(self.builds, needs)
        return self._deployment

    def _may_retry(self, fault: ServerFault) -> bool:
        if self.facts.retried_after:
            return False
        self.facts.retried_after = fault.cause
        return True

    def check(self, attempt: Attempt, failed: Failed) -> list[Problem]:
        """Stage 5. Add what a check raised to its attempt, and return the problems, waived or not."""
        problems = failed.problems(partial(self.runner.waivers.find, self.case, attempt.name))
        attempt.problems += problems
        if isinstance(failed.error, ServerFault):
            self._give_up(failed.error, waiver_of(problems))
        return problems

    def _give_up(self, error: BaseException, waiver: str | None) -> None:
        """Leave the later checks unjudged. The waiver of a crash covers them too."""
        self._lost = self._lost or NotJudged.after(error, self._check)
        if self._lost.check == self._check:
            self._lost.waiver = waiver
        if isinstance(error, ServerFault):
            self.facts.cause = self.facts.cause or error.cause

    def pointers(self, error: BaseException | None) -> str:
        """Return the lines that end a failure's message: the log, and how to run the case again."""
        if isinstance(error, NotJudged):
            return ""
        log = ""
        if self.facts.log and not isinstance(error, ServerFault):  # which names its own log
            log = f"\nLog: {self.runner.config.folder / self.facts.log}"
        return f"\n{log}\nReproduce: {self.runner.config.reproduce(self.case)}"

    def record(self, attempt: Attempt) -> Update:
        """Stage 6. Return what is known of the check and the case so far, for the controller's record."""
        self._keep_evidence()
        return Update.of(attempt, self.facts, cleaner(self.case))

    def _keep_evidence(self) -> None:
        if self._deployment and (server := self._deployment.servers.get(MAIN)) and server.workers:
            self.facts.evidence = [worker.as_dict() for worker in server.workers]

    def stop_services(self) -> None:
        """Stop the services and keep the cards, so that the next check gets a new server."""
        self._keep_evidence()
        if self._deployment:
            with self.facts.timing("stop"):
                self._deployment.stop()

    def close(self) -> None:
        """Stop the services, and free the cards."""
        try:
            self.stop_services()
        finally:
            self.runner.leasing.lock.release()
            if deployment := self._deployment:
                self._deployment, self.choice = None, Choice()
                self.facts.ended = time.time()
                deployment.lease.release()
