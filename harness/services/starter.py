"""Turns a case into a running server."""

import json
import os
import shlex
import socket
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path

from harness.engines.engine import Engine
from harness.engines.launch import Launch, LaunchContext
from harness.errors import HarnessError
from harness.files import write_atomically
from harness.matrix.case import Case
from harness.secrets import redact, redact_argv, scrub_nested
from harness.services.environment import engine_environment, scratch_variables
from harness.services.server import Server
from harness.services.tree import Order, ProcessTree, new_supervisor
from harness.services.warm import WarmInterpreters
from harness.services.watchdog import stall_seconds
from harness.terminal import Progress

# What runs in place of the word "vllm", for each value of the `launcher` axis.
_MODULES = {"serve": "vllm.entrypoints.cli.main", "external": "npu_matrix_engine.external.launcher"}

# A socket's path has 107 bytes, of which the scratch folder's name and vLLM's UUID take 61.
_LONGEST_TEMPORARY_FOLDER = 40

_MOST_RESERVED = 8  # a port needs reserving only until its server listens on it


class Starter:
    """One for each process. Those that are given the same ``run`` share their warm interpreters."""

    hosts = 1  # that share a case's cards

    def __init__(self, engine: Engine, run: str = "") -> None:
        self._engine = engine
        self._inherited = dict(os.environ)  # before a library that a check imports can add to it
        self._warm = WarmInterpreters(run or uuid.uuid4().hex)
        self._stall = stall_seconds(engine.platform.stall_seconds)
        self._ports: list[socket.socket] = []

    def warm_up(self, case: Case) -> None:
        """Has the engine imported in the background, if the case can start warm. Returns at once."""
        if self._engine.warm_start:
            launch = self._engine.launch(case, LaunchContext.example(case))
            self._warm.hold(self._engine.python, self._warm_environment(launch))

    def start(
        self, case: Case, cards: tuple[int, ...], lease_fds: Sequence[int], folder: Path, progress: Progress
    ) -> Server:
        """A server that has generated a token. If it raises, nothing is left running."""
        server = self.spawn(case, self.site(case, cards, progress), lease_fds, folder)
        try:
            server.wait_until_ready(progress)
        except BaseException:
            server.stop()
            raise
        return server

    def site(self, case: Case, cards: tuple[int, ...], progress: Progress) -> LaunchContext:
        model_path = self._engine.fetch_model(case, progress)
        name = f"npu-matrix-{uuid.uuid4().hex[:12]}"
        return LaunchContext(
            cards, self._reserve_port(), name, str(model_path.absolute()), _temporary_folder() / name
        )

    def spawn(self, case: Case, site: LaunchContext, lease_fds: Sequence[int], folder: Path) -> Server:
        """A server that may not be ready yet, and that the caller must stop."""
        launch = self._engine.launch(case, site)
        env = engine_environment(self._inherited, launch)
        order = Order(
            command=[str(self._engine.python), "-m", _MODULES[case.launcher], *launch.argv[1:]],
            env={**scratch_variables(site.scratch), **env},
            log=str(folder.absolute() / "server.log"),
            scratch=str(site.scratch),
            grace=self._engine.platform.stop_grace_seconds,
        )
        self._write_files(order, launch)
        return Server(case, self._engine, site, self._run(order, launch, lease_fds), self._stall)

    def close(self) -> None:
        self._warm.close()
        while self._ports:
            self._ports.pop().close()

    def _reserve_port(self) -> int:
        """The kernel gives a held port to nobody who asks for a free one, yet vLLM can bind it."""
        reservation = socket.socket()
        reservation.bind(("127.0.0.1", 0))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._ports.append(reservation)
        if len(self._ports) > _MOST_RESERVED:
            self._ports.pop(0).close()
        return int(reservation.getsockname()[1])

    def _warm_environment(self, launch: Launch) -> dict[str, str]:
        env = engine_environment(self._inherited, launch)
        return {name: value for name, value in env.items() if name not in launch.read_late}

    def _run(self, order: Order, launch: Launch, lease_fds: Sequence[int]) -> ProcessTree:
        if self._engine.warm_start:
            env = self._warm_environment(launch)
            tree = ProcessTree(self._warm.new_supervisor(self._engine.python, env), order, lease_fds)
            if tree.pid is not None:
                return tree
            # A cold start will fail likewise, and leave the reason in the case's log.
            Path(order.log).write_text(
                "npu-matrix: the warm interpreter ended early, so this start is cold.\n"
            )
        return ProcessTree(new_supervisor(), order, lease_fds)

    def _write_files(self, order: Order, launch: Launch) -> None:
        log = Path(order.log)
        changed = {name: value for name, value in order.env.items() if self._inherited.get(name) != value}
        replaced = (name for name in (*changed, *launch.unset) if name in self._inherited)
        record = {
            "command": shlex.join(redact_argv(order.command, order.env)),
            "argv": redact_argv(launch.argv, order.env),
            "env": redact({**launch.env, **changed}),
            "overridden": redact({name: self._inherited[name] for name in replaced}),
        }
        text = json.dumps(scrub_nested(record, order.env), indent=1)
        try:
            write_atomically(log.with_name("command.json"), text)
            if log.exists():  # the case's earlier server, whose fault may be why there is another
                log.rename(log.with_name(f"server.{len(list(log.parent.glob('server*.log')))}.log"))
            log.touch()
        except OSError as error:
            raise HarnessError(f"Cannot write the server's log in {log.parent}: {error.strerror}.") from None


def _temporary_folder() -> Path:
    folder = tempfile.gettempdir()
    return Path(folder if len(os.fsencode(folder)) <= _LONGEST_TEMPORARY_FOLDER else "/tmp")
