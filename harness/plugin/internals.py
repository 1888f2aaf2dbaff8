"""Everything that relies on the internals of pytest, xdist and other plugins. Look here after an upgrade.

Most of it is the controller's side of a parallel run. xdist starts its workers before anything is
collected, and sends tests to any idle one. We start them after collection, and send a case only once
cards are leased for it.
"""

import contextlib
import importlib
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import psutil
import pytest
from _pytest.mark.expression import Expression
from xdist.dsession import DSession, Interrupted
from xdist.workermanage import WorkerController

from harness.cards.dispatcher import POLL_SECONDS, Dispatcher
from harness.cards.leases import Lease
from harness.cards.packing import Job
from harness.errors import HarnessError
from harness.plugin.leasing import GRANTS, Grant

# Counted in ticks, not by the clock, so that suspending the whole run with Ctrl-Z kills no worker.
FROZEN_TICKS = round(10 / POLL_SECONDS)


_ASKED_DIST = pytest.StashKey[str]()


def module_of_fixture(item: pytest.Function, name: str) -> str | None:
    """Return the name of the module that defines the item's fixture, if it has one by that name."""
    definitions = item._fixtureinfo.name2fixturedefs.get(name)
    return definitions[-1].func.__module__ if definitions else None


def evaluate(expression: str, matcher: Any) -> bool:
    """Return the value of a -k or -m expression."""
    return Expression.compile(expression).evaluate(matcher)


def hide_progress(config: pytest.Config) -> None:
    """Stop pytest from printing file names and percentages, which mean nothing without its dots."""
    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
        terminal.showfspath = False
        terminal._show_progress_info = False


def collect_everything_under_lf(config: pytest.Config) -> None:
    """Make --lf deselect the checks that passed. It would otherwise never collect them."""
    if shortcut := config.pluginmanager.get_plugin("lfplugin-collwrapper"):
        config.pluginmanager.unregister(shortcut)


def will_be_rerun(report: pytest.TestReport) -> bool:
    """Return whether pytest-rerunfailures will run the report's test again."""
    return str(report.outcome) == "rerun"


def delay_workers(config: pytest.Config) -> None:
    """Keep xdist from starting its workers now. Call this before its `pytest_configure`."""
    if hasattr(config.option, "dist"):  # not under -p no:xdist
        config.stash[_ASKED_DIST] = config.option.dist
        config.option.dist = "no"


def has_xdist(config: pytest.Config) -> bool:
    """Return whether workers can be started."""
    return _ASKED_DIST in config.stash


def run_as_xdist_would(session: pytest.Session) -> bool | None:
    """Give -n and --dist their usual meaning. Return None if they ask for no workers."""
    config = session.config
    config.option.dist = config.stash[_ASKED_DIST]
    if config.option.dist == "no" or not config.option.tx:
        return None
    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
        terminal.showfspath = False
    return _run_controller(session, DSession(config))


def run_on_cards(
    session: pytest.Session, workers: int, dispatcher: Dispatcher, checks: Mapping[Job, list[str]]
) -> bool:
    """Run each job's node IDs on one of so many workers, as its cards come free. Return True."""
    option = session.config.option
    option.dist, option.tx, option.numprocesses = "load", ["popen"] * workers, workers
    scheduling = CardScheduling(session.config, dispatcher, checks)
    return _run_controller(session, CardSession(session, scheduling))


def _run_controller(session: pytest.Session, controller: DSession) -> bool:
    _pin_project(session.config)
    _distribute_coverage(session.config)
    session.config.pluginmanager.register(controller, "dsession")
    controller.pytest_sessionstart(session)
    return bool(controller.pytest_runtestloop())


def _pin_project(config: pytest.Config) -> None:
    """Give the workers our root. They would take the --results folder, made since, for their tests."""
    root = f"--rootdir={config.rootpath}", f"--confcutdir={config.known_args_namespace.confcutdir}"
    _add_worker_arguments(config, "-p", "harness.plugin", "-c", str(config.inipath or os.devnull), *root)


def _add_worker_arguments(config: pytest.Config, *arguments: str) -> None:
    given = config.invocation_params
    config.invocation_params = replace(given, args=(*arguments, *given.args))


def _distribute_coverage(config: pytest.Config) -> None:
    """Tell pytest-cov that there are workers after all. With no -n, it began to measure one process."""
    plugin = config.pluginmanager.get_plugin("_cov")
    if plugin is None or plugin.cov_controller is None:
        return
    # Its two controllers hold the same state. Starting the other afresh would lose what was measured.
    plugin.cov_controller.__class__ = importlib.import_module("pytest_cov.engine").DistMaster
    _add_worker_arguments(config, "--cov-append")  # or one that starts late erases the data of the others


class EndOfCase(pytest.Item):
    """Follows each case to its worker, which holds back the last item sent until it knows the next."""

    def runtest(self) -> None:
        raise NotImplementedError


@dataclass
class Worker:
    node: WorkerController
    indices: dict[str, int] = field(default_factory=dict)  # by node ID; empty until it has collected
    end_of_case: int = 0  # the index of its `EndOfCase`
    job: Job | None = None
    lease: Lease | None = None


class CardScheduling:
    """Implements `xdist.scheduler.Scheduling`. All of it runs in the controller's main thread."""

    def __init__(
        self, config: pytest.Config, dispatcher: Dispatcher, checks: Mapping[Job, list[str]]
    ) -> None:
        self.config = config  # xdist's own schedulers have it, and pytest-rerunfailures reads it
        self._dispatcher = dispatcher
        self._checks = checks  # the node IDs that are yet to finish
        self._jobs = {nodeid: job for job, nodeids in checks.items() for nodeid in nodeids}
        self._workers: dict[WorkerController, Worker] = {}
        dispatcher.queue = list(checks)

    @property
    def nodes(self) -> list[WorkerController]:
        return list(self._workers)

    @property
    def collection_is_completed(self) -> bool:
        return True  # The controller has collected, so no worker waits for the others.

    @property
    def has_pending(self) -> bool:
        return bool(self._dispatcher.queue) or any(worker.job for worker in self._workers.values())

    @property
    def tests_finished(self) -> bool:
        return not self.has_pending

    def add_node(self, node: WorkerController) -> None:
        self._workers[node] = Worker(node)

    def add_node_collection(self, node: WorkerController, collection: Sequence[str], *_: object) -> None:
        worker = self._workers[node]
        worker.indices = {nodeid: index for index, nodeid in enumerate(collection)}
        worker.end_of_case = len(collection)
        for nodeids in self._checks.values():
            if missing := [nodeid for nodeid in nodeids if nodeid not in worker.indices]:
                raise pytest.UsageError(
                    f"Worker {node.gateway.id} did not collect {missing[0]}. "
                    "Was a matrix or a suite edited during the run?"
                )

    def mark_test_complete(self, node: WorkerController, item_index: int, duration: float = 0) -> None:
        worker = self._workers[node]
        if worker.job and item_index != worker.end_of_case:
            self._checks[worker.job].pop(0)
            if not self._checks[worker.job]:
                self.release(node)
                worker.job = None
                self.schedule()

    def mark_test_pending(self, item: str) -> None:
        """Put back the check that `remove_node` has just returned, for a plugin that reruns it."""
        job = self._jobs[item]
        if not self._checks[job]:
            self._dispatcher.queue.insert(0, job)
        self._checks[job].insert(0, item)

    def remove_pending_tests_from_node(self, node: WorkerController, indices: Sequence[int]) -> None:
        raise NotImplementedError  # only follows a request to steal work, which we never send

    def remove_node(self, node: WorkerController) -> str | None:
        """Return the check that died with the worker. The rest of its case starts anew."""
        job = self._workers.pop(node).job
        if job is None:
            return None
        crashed = self._checks[job].pop(0)
        if self._checks[job]:
            self._dispatcher.queue.insert(0, job)
        return crashed

    def schedule(self) -> None:
        for worker in self._workers.values():
            if worker.indices and not (worker.job or worker.node.shutting_down):
                if not (self._dispatcher.queue and (answer := self._dispatcher.poll())):
                    return
                self._send(worker, *answer)

    def release(self, node: WorkerController) -> None:
        if (worker := self._workers.get(node)) and worker.lease:
            worker.lease.release()

    def _send(self, worker: Worker, job: Job, answer: Lease | HarnessError) -> None:
        worker.job = job
        grant: Grant
        if isinstance(answer, Lease):
            worker.lease = answer
            grant = [asdict(self._dispatcher.host.cards[card]) for card in answer.cards]
        else:
            grant = str(answer)
        indices = [worker.indices[nodeid] for nodeid in self._checks[job]]
        with contextlib.suppress(OSError):  # It has just died, and `remove_node` follows.
            worker.node.workerinput[GRANTS].send((job.name, grant))
            worker.node.send_runtest_some([*indices, worker.end_of_case])


class CardSession(DSession):  # type: ignore[misc]
    """xdist's controller, with a clock: another run's release is not an event that xdist sees."""

    def __init__(self, session: pytest.Session, scheduling: CardScheduling) -> None:
        super().__init__(session.config)
        self._session = session
        self._scheduling = scheduling
        self._stopped_ticks: dict[psutil.Process, int] = {}

    def pytest_configure_node(self, node: WorkerController) -> None:
        node.workerinput[GRANTS] = node.gateway.newchannel()
        self._stopped_ticks[psutil.Process(node.gateway._rinfo().pid)] = 0

    def pytest_xdist_make_scheduler(self) -> CardScheduling:
        return self._scheduling

    def pytest_testnodedown(self, node: WorkerController) -> None:
        """The only word of a worker that -x has stopped. A supervisor that lives on keeps its own hold."""
        self._scheduling.release(node)

    def pytest_handlecrashitem(self, report: pytest.TestReport) -> None:
        worker = report.node.gateway.id
        report.longrepr = f"The pytest worker {worker} died or froze during this check, so it was not judged."

    def pytest_runtestloop(self) -> bool:
        done = threading.Event()
        threading.Thread(target=self._tick_until, args=[done], daemon=True).start()
        try:
            super().pytest_runtestloop()
        except KeyboardInterrupt as stop:
            self._take_last_reports()
            if isinstance(stop, Interrupted) and self._session.shouldfail:
                raise pytest.Session.Failed(str(stop)) from None  # -x exits with 1, as in a serial run
            raise
        finally:
            done.set()
        if self._scheduling.has_pending:
            raise pytest.Session.Failed("too many workers crashed, so some cases did not run")
        return True

    def worker_tick(self) -> None:
        """`DSession.loop_once` calls this for the event named "tick"."""
        self._kill_frozen_workers()
        self._scheduling.schedule()

    def worker_testreport(self, node: WorkerController, rep: pytest.TestReport) -> None:
        """xdist does not notice a plugin of the controller stopping the run, as a full disk does."""
        super().worker_testreport(node, rep)
        self.shouldstop: bool | str = self.shouldstop or self._session.shouldfail or self._session.shouldstop

    def _tick_until(self, done: threading.Event) -> None:
        while not done.wait(POLL_SECONDS):
            if self.queue.empty():
                self.queue.put(("tick", {}))

    def _kill_frozen_workers(self) -> None:
        for process, ticks in self._stopped_ticks.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._stopped_ticks[process] = ticks + 1 if process.status() == psutil.STATUS_STOPPED else 0
                if ticks > FROZEN_TICKS:
                    process.kill()

    def _take_last_reports(self) -> None:
        while not self.queue.empty():
            name, arguments = self.queue.get()
            if name == "testreport":
                self.worker_testreport(**arguments)
