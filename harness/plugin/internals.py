"""Everything that relies on the internals of pytest, xdist and pytest-cov. Look here after an upgrade.

xdist starts its workers before anything is collected, and sends tests to any idle one. We start them
after collection, and send a case only when `cards.scheduler` has leased cards for it.
"""

import contextlib
import importlib
import io
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import pytest
from _pytest.mark.expression import Expression
from xdist.dsession import DSession, Interrupted
from xdist.workermanage import WorkerController

from harness.cards.leases import POLL_SECONDS
from harness.cards.scheduler import FrozenWorkers, Grant, Scheduler, checks_by_job, end_with_controller
from harness.plugin.session import RUNNER, SELECTION, case_of, is_controller, refusing, runs_tests

_ASKED_DIST = pytest.StashKey[str]()
_END = "end of case"
_GRANTS = "npu_matrix_grants"  # in a worker's input: the channel on which it receives its cards


def module_of_fixture(item: pytest.Function, name: str) -> str | None:
    """Return the name of the module that defines the item's fixture, if it has one by that name."""
    definitions = item._fixtureinfo.name2fixturedefs.get(name)
    return definitions[-1].func.__module__ if definitions else None


def matches(expression: str, matcher: Any) -> bool:
    """Return the value of a -k or -m expression. An empty one matches everything."""
    return not expression.strip() or Expression.compile(expression).evaluate(matcher)


def hide_progress(config: pytest.Config) -> None:
    """Stop pytest from printing file names and percentages, which mean nothing without its dots."""
    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
        terminal.showfspath = terminal._show_progress_info = False


def filter_terminal(config: pytest.Config, change: Callable[[str], str]) -> None:
    """Pass all that pytest prints from now on through `change`: also warnings, and tests with no case."""
    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
        write = terminal._tw.write
        terminal._tw.write = lambda text, **markup: write(change(text), **markup)


@contextlib.contextmanager
def holding_output(config: pytest.Config) -> Iterator[None]:
    """Keep back what pytest and xdist print inside this block, and print it afterwards."""
    writer = config.get_terminal_writer()
    file, held = writer._file, io.StringIO()
    writer._file = held
    try:
        yield
    finally:
        writer._file = file
        file.write(held.getvalue())


def collect_everything_under_lf(config: pytest.Config) -> None:
    """Make --lf deselect the checks that passed. It would otherwise never collect them."""
    if shortcut := config.pluginmanager.get_plugin("lfplugin-collwrapper"):
        config.pluginmanager.unregister(shortcut)


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config.option, "dist"):  # keep xdist, if it is loaded, from starting its workers now
        config.stash[_ASKED_DIST], config.option.dist = config.option.dist, "no"
    if _GRANTS in getattr(config, "workerinput", {}):
        end_with_controller()


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    """Run the tests on workers, or return None to leave them to this process."""
    config, option = session.config, session.config.option
    if not (_ASKED_DIST in config.stash and is_controller(config) and session.items and runs_tests(session)):
        return None
    if option.usepdb or option.trace or option.url or option.numprocesses == 0:
        return None
    if not config.stash[SELECTION].selected:  # so -n and --dist have their usual meaning
        option.dist = config.stash[_ASKED_DIST]
        return _run_workers(session, DSession(config)) if option.dist != "no" and option.tx else None
    runner = config.stash[RUNNER]
    with refusing("cannot run the cases"):
        tests = {item.nodeid: case_of(item) for item in session.items}
        jobs = checks_by_job(tests, runner.problems, runner.engine, runner.leasing.width)
        scheduler = Scheduler(runner.leasing.dispatcher, jobs)
        workers = scheduler.useful_workers(len(option.tx) or runner.engine.platform.cases_at_once)
        if workers < 2:
            return None
        scheduler.start()
        option.dist, option.tx, option.numprocesses = "load", ["popen"] * workers, workers
        return _run_workers(session, CardSession(session, scheduler))


def _run_workers(session: pytest.Session, controller: DSession) -> bool:
    config = session.config
    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
        terminal.showfspath = False
    # Give the workers our root. They would take the --results folder, made since, for their tests.
    words = ["-p", "harness.plugin", "-c", str(config.inipath or os.devnull), f"--rootdir={config.rootpath}"]
    words.append(f"--confcutdir={config.known_args_namespace.confcutdir}")
    if coverage := getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None):
        # With no -n, pytest-cov began to measure one process. A new controller would lose what it has.
        coverage.__class__ = importlib.import_module("pytest_cov.engine").DistMaster
        words.append("--cov-append")  # or a worker that starts late erases the data of the others
    config.invocation_params = replace(
        config.invocation_params, args=(*words, *config.invocation_params.args)
    )
    config.pluginmanager.register(controller, "dsession")
    controller.pytest_sessionstart(session)
    return bool(controller.pytest_runtestloop())


class EndOfCase(pytest.Item):
    """Follows each case to its worker, which holds back the last item sent until it knows the next."""

    def runtest(self) -> None:
        raise NotImplementedError


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> bool | None:
    return isinstance(item, EndOfCase) or None


@pytest.hookimpl(wrapper=True, specname="pytest_runtestloop")
def pytest_runtestloop_of_a_worker(session: pytest.Session) -> Generator[None, object, object]:
    def receive(fields: dict[str, Any] | None) -> None:  # in execnet's thread, before the checks arrive
        if fields:
            session.config.stash[RUNNER].leasing.grants[fields["job"]] = Grant(**fields)
        elif looping:  # the controller was interrupted, and execnet would let the case run on for 5 s
            os.kill(os.getpid(), signal.SIGTERM)

    looping = True
    if (channel := getattr(session.config, "workerinput", {}).get(_GRANTS)) is not None:
        session.items.append(EndOfCase.from_parent(session, name=_END))
        channel.setcallback(receive, endmarker=None)
    try:
        return (yield)
    finally:
        looping = False


class CardScheduling:
    """Adapts our `Scheduler` to `xdist.scheduler.Scheduling`. Runs in the controller's main thread."""

    collection_is_completed = True  # the controller has collected, so no worker waits for the others

    def __init__(self, config: pytest.Config, scheduler: Scheduler) -> None:
        self.config = config  # xdist's own schedulers have it, and pytest-rerunfailures reads it
        self.mark_test_pending = scheduler.put_back
        self._scheduler = scheduler
        self._indices: dict[WorkerController, dict[str, int]] = {}  # of each test; `EndOfCase` follows them

    @property
    def nodes(self) -> list[WorkerController]:
        return list(self._indices)

    @property
    def has_pending(self) -> bool:
        return self._scheduler.has_pending

    @property
    def tests_finished(self) -> bool:
        return not self.has_pending

    def add_node(self, node: WorkerController) -> None:
        self._indices[node] = {}  # until it has collected

    def add_node_collection(self, node: WorkerController, collection: Sequence[str], *_: object) -> None:
        if missing := self._scheduler.job_of.keys() - set(collection):
            raise pytest.UsageError(
                f"Worker {node.gateway.id} did not collect {min(missing)}. "
                "Was a matrix or a suite edited during the run?"
            )
        self._indices[node] = {test: index for index, test in enumerate([*collection, _END])}

    def mark_test_complete(self, node: WorkerController, item_index: int, duration: float = 0) -> None:
        if self._scheduler.is_busy(node) and item_index != self._indices[node][_END]:
            self._scheduler.finish_check(node)
            if not self._scheduler.is_busy(node):
                self.schedule()

    def remove_node(self, node: WorkerController) -> str | None:
        del self._indices[node]
        return self._scheduler.remove(node)

    def schedule(self) -> None:
        for node, indices in self._indices.items():
            if not indices or self._scheduler.is_busy(node) or node.shutting_down:
                continue
            if not (assigned := self._scheduler.assign(node)):
                return
            grant, checks = assigned
            with contextlib.suppress(OSError):  # it has just died, and `remove_node` follows
                node.workerinput[_GRANTS].send(asdict(grant))
                node.send_runtest_some([indices[test] for test in (*checks, _END)])


class CardSession(DSession):  # type: ignore[misc]
    """xdist's controller, with a clock: another run's release is not an event that xdist sees."""

    def __init__(self, session: pytest.Session, scheduler: Scheduler) -> None:
        super().__init__(session.config)
        self._session = session
        self._scheduler = scheduler
        self._scheduling = CardScheduling(session.config, scheduler)
        self._frozen = FrozenWorkers()

    def pytest_configure_node(self, node: WorkerController) -> None:
        node.workerinput[_GRANTS] = node.gateway.newchannel()
        self._frozen.watch(node.gateway._rinfo().pid)

    def pytest_xdist_make_scheduler(self) -> CardScheduling:
        return self._scheduling

    def pytest_testnodedown(self, node: WorkerController) -> None:
        self._scheduler.release(node)  # this is the only word of a worker that -x has stopped

    def pytest_handlecrashitem(self, report: pytest.TestReport) -> None:
        worker = report.node.gateway.id
        report.longrepr = f"The pytest worker {worker} died or froze during this check, so it was not judged."

    def pytest_runtestloop(self) -> bool:
        done = threading.Event()
        threading.Thread(target=self._tick_until, args=[done], daemon=True).start()
        try:
            super().pytest_runtestloop()
        except KeyboardInterrupt as stop:
            while not self.queue.empty():  # the last reports
                name, arguments = self.queue.get()
                if name == "testreport":
                    self.worker_testreport(**arguments)
            if isinstance(stop, Interrupted) and self._session.shouldfail:
                raise pytest.Session.Failed(str(stop)) from None  # -x exits with 1, as in a serial run
            raise
        finally:
            done.set()
        if self._scheduler.has_pending:
            raise pytest.Session.Failed("too many workers crashed, so some cases did not run")
        return True

    def worker_tick(self) -> None:  # `DSession.loop_once` calls this for the event named "tick"
        self._frozen.look()
        self._scheduling.schedule()

    def worker_testreport(self, node: WorkerController, rep: pytest.TestReport) -> None:
        super().worker_testreport(node, rep)
        # xdist does not notice a plugin of the controller stopping the run, as a full disk does.
        self.shouldstop: bool | str = self.shouldstop or self._session.shouldfail or self._session.shouldstop

    def _tick_until(self, done: threading.Event) -> None:
        while not done.wait(POLL_SECONDS):
            if self.queue.empty():
                self.queue.put(("tick", {}))
