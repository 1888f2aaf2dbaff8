"""`npu-matrix serve ID`: a case's server, for as long as the user wants it."""

import argparse
import signal
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace

from harness.cards.dispatcher import Dispatcher
from harness.cards.scheduler import job_for
from harness.config import new_run_folder
from harness.engines.detect import open_engine
from harness.engines.engine import Engine
from harness.lint.files import findings_by_case
from harness.log import logging_to
from harness.matrix.case import Case
from harness.matrix.loading import load_matrices
from harness.planning.options import ENGINE_OPTIONS, declare, engine_options
from harness.planning.planner import Planner
from harness.preparation import complete_model, require_live_settings
from harness.results.attempt import cleaner
from harness.results.record import case_folder
from harness.services.deployment import MAIN, Deployment, show_progress
from harness.services.script import launch_script
from harness.services.starter import Starter
from harness.terminal import printable

_POLL_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="a case, as `npu-matrix plan` lists it")
    parser.add_argument("--print", action="store_true", help="start nothing, and print a shell script")
    declare(parser.add_argument, "--matrix", *ENGINE_OPTIONS, "--cards", "--results")


def run(arguments: argparse.Namespace) -> int:
    # One launch gains nothing from a warm interpreter, and a debugger is better off without one.
    engine = open_engine(replace(engine_options(arguments), cold=True))
    case = Planner(load_matrices(arguments.matrix), engine, None).case(arguments.id)
    require_live_settings(findings_by_case(engine, [case]).get(case.id, []))
    if arguments.print:
        print(launch_script(engine, case, lambda text: print(printable(text), file=sys.stderr)))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return _serve(engine, case, arguments)


def _serve(engine: Engine, case: Case, arguments: argparse.Namespace) -> int:
    """Return 0 once the user has ended a server that was ready. Raise ServerFault if it ends by itself."""

    def progress(text: str) -> None:
        show_progress(case, text)

    folder = (arguments.results or new_run_folder()).absolute()
    with ExitStack() as stack:
        stack.enter_context(logging_to(folder, cleaner(case)))
        engine.prepare(progress)
        complete_model(case, engine.fetch_model(case, progress), engine)
        dispatcher = stack.enter_context(closing(Dispatcher(engine.platform, arguments.cards, progress)))
        lease = dispatcher.wait_for(job_for(case, engine, case.cards))
        starter = stack.enter_context(closing(Starter(engine)))
        deployment = Deployment(case, lease, case_folder(folder, case.id))
        stack.callback(deployment.stop)
        server = deployment.start(MAIN, starter, case)
        cards = ", ".join(map(str, lease.cards))
        progress(f"serves the model {server.name} on cards {cards}. Ctrl-C stops it. Log: {server.log}")
        try:
            print(server.url, flush=True)
            while True:
                server.raise_if_gone()
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            return 0
