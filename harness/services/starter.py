"""Turns a case into a running server."""

import json
import logging
import os
import shlex
import socket
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from harness.engines.engine import Engine
from harness.engines.launch import Launch, LaunchContext, Node, Span
from harness.errors import HarnessError
from harness.files import ENGINE_PATH, write_atomically
from harness.matrix.case import Case
from harness.secrets import redact, redact_argv, scrub_nested
from harness.services.ports import reserve
from harness.services.server import Server
from harness.services.tree import ProcessSpec, ProcessTree, new_supervisor
from harness.services.warm import WarmInterpreters
from harness.services.watchdog import stall_seconds
from harness.terminal import Progress

# Where temporary files, vLLM's sockets and the workers' evidence go. All are read late, so one warm
# interpreter serves every case.
_SCRATCH_VARIABLES = ("TMPDIR", "VLLM_RPC_BASE_PATH", "NPU_MATRIX_SCRATCH")

# Never inherited: they differ between the processes of a run, or would give all its servers one port.
# With CI set, torch turns some warnings into errors, and a case that passes at a desk could not start.
_DROPPED = ("COLUMNS", "LINES", "VLLM_PORT", "VLLM_API_KEY", "CI", *_SCRATCH_VARIABLES)


def engine_environment(inherited: Mapping[str, str], launch: Launch) -> dict[str, str]:
    """All but the `scratch_variables`."""
    env = {
        name: value
        for name, value in inherited.items()
        if name not in (*_DROPPED, *launch.unset) and not name.startswith("PYTEST_")
    }
    env.update(launch.env)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ENGINE_PATH), env.get("PYTHONPATH")]))
    env["PYTHONUNBUFFERED"] = "1"  # so that the last words of a killed process reach the log
    if "VLLM_PLUGINS" in env:  # a list of the only plugins to load
        env["VLLM_PLUGINS"] = ",".join(filter(None, [env["VLLM_PLUGINS"], "npu_matrix"]))
    return env


def scratch_variables(scratch: Path) -> dict[str, str]:
    return dict.fromkeys(_SCRATCH_VARIABLES, str(scratch))


# What runs in place of the word "vllm", for each value of the `launcher` axis.
LAUNCHER_MODULES = {"serve": "npu_matrix_engine.vllm_main", "external": "npu_matrix_engine.external.launcher"}


def command_of(engine: Engine, case: Case, launch: Launch) -> list[str]:
    return [str(engine.python), "-m", LAUNCHER_MODULES[case.launcher], *launch.argv[1:]]


# A socket's path has 107 bytes, of which the scratch folder's name and vLLM's UUID take 61.
_LONGEST_TEMPORARY_FOLDER = 40

_MOST_RESERVED = 8  # a port needs reserving only until its server listens on it


logger = logging.getLogger(__name__)


class Service(Protocol):
    """A running part of a deployment: a server, or another host's share of one."""

    def stop(self) -> None: ...


class Starter:
    """Starts one engine's servers for `Deployment`. Those with the same ``run`` share warm interpreters."""

    hosts = 1  # that share a case's cards
    address = "127.0.0.1"  # of this host, as the others reach it

    def __init__(self, engine: Engine, run: str = "") -> None:
        self.engine = engine
        self._inherited = dict(os.environ)  # before a library that a check imports can add to it
        self._warm = WarmInterpreters(run or uuid.uuid4().hex)
        self.stall = stall_seconds(engine.platform.stall_seconds)
        self._ports: list[socket.socket] = []

    def warm_up(self, case: Case) -> None:
        """Has the engine imported in the background, if the case can start warm. Returns at once."""
        if self.engine.warm_start:
            launch = self.engine.launch(case, LaunchContext.example(case))
            self._warm.hold(self.engine.python, self._warm_environment(launch))

    def site(self, case: Case, cards: tuple[int, ...], progress: Progress) -> LaunchContext:
        model_path = self.engine.fetch_model(case, progress)
        name = f"npu-matrix-{uuid.uuid4().hex[:12]}"
        return LaunchContext(cards, self._reserve_port(), name, str(model_path.absolute()), scratch_of(name))

    def spawn(self, case: Case, site: LaunchContext, lease_fds: Sequence[int], folder: Path) -> Server:
        """A server that may not be ready yet, and that the caller must stop."""
        launch = self.engine.launch(case, site)
        env = engine_environment(self._inherited, launch)
        spec = ProcessSpec(
            command=command_of(self.engine, case, launch),
            env={**scratch_variables(site.scratch), **env},
            log=str(folder.absolute() / "server.log"),
            scratch=str(site.scratch),
            grace=self.engine.platform.stop_grace_seconds,
        )
        self._write_files(spec, launch)
        return Server(case, self.engine, site, self._run(spec, launch, lease_fds), self.stall)

    def spawn_other_hosts(self, server: Server) -> Mapping[str, Service]:
        """Start the rest of a server that spans hosts, and return those parts by name."""
        return {}

    def node(self, span: Span, leading_host: int, ports: tuple[int, int]) -> Node:
        """Return the network settings of one server of a pair that spans hosts."""
        raise HarnessError("This pair needs more cards than one host has. Run it with `npu-matrix nodes`.")

    def run_python(self, case: Case, arguments: Sequence[str], scratch: Path, folder: Path) -> ProcessTree:
        """Run a program that needs no card, such as a proxy, under the engine's interpreter."""
        example = self.engine.launch(case, LaunchContext.example(case))
        # It talks only to the case's own servers, which a proxy of the host could not reach.
        env = {**case.env, "ASCEND_RT_VISIBLE_DEVICES": "", "NO_PROXY": "*", "no_proxy": "*"}
        launch = Launch(("python", *arguments), env, example.unset)
        spec = ProcessSpec(
            command=[str(self.engine.python), *arguments],
            env={**scratch_variables(scratch), **engine_environment(self._inherited, launch)},
            log=str(folder.absolute() / "server.log"),
            scratch=str(scratch),
            grace=0,
        )
        self._write_files(spec, launch)
        return ProcessTree(new_supervisor(), spec, ())

    def close(self) -> None:
        self._warm.close()
        while self._ports:
            self._ports.pop().close()

    def _reserve_port(self) -> int:
        reservation = reserve()
        self._ports.append(reservation)
        if len(self._ports) > _MOST_RESERVED:
            self._ports.pop(0).close()
        return int(reservation.getsockname()[1])

    def _warm_environment(self, launch: Launch) -> dict[str, str]:
        env = engine_environment(self._inherited, launch)
        return {name: value for name, value in env.items() if name not in launch.read_late}

    def _run(self, spec: ProcessSpec, launch: Launch, lease_fds: Sequence[int]) -> ProcessTree:
        if self.engine.warm_start:
            env = self._warm_environment(launch)
            tree = ProcessTree(self._warm.new_supervisor(self.engine.python, env), spec, lease_fds)
            if tree.pid is not None:
                return tree
            # A cold start will fail likewise, and leave the reason in the case's log.
            Path(spec.log).write_text(
                "npu-matrix: the warm interpreter ended early, so this start is cold.\n"
            )
        return ProcessTree(new_supervisor(), spec, lease_fds)

    def _write_files(self, spec: ProcessSpec, launch: Launch) -> None:
        log = Path(spec.log)
        changed = {name: value for name, value in spec.env.items() if self._inherited.get(name) != value}
        replaced = (name for name in (*changed, *launch.unset) if name in self._inherited)
        record = {
            "command": shlex.join(redact_argv(spec.command, spec.env)),
            "argv": redact_argv(launch.argv, spec.env),
            "env": redact({**launch.env, **changed}),
            "overridden": redact({name: self._inherited[name] for name in replaced}),
        }
        logger.debug("command: %s", record["command"])
        begin_log(log, json.dumps(scrub_nested(record, spec.env), indent=1))


def begin_log(log: Path, command: str) -> None:
    """Make an empty log, with the server's command beside it."""
    try:
        write_atomically(log.with_name("command.json"), command)
        if log.exists():  # the case's earlier server, whose fault may be why there is another
            log.rename(log.with_name(f"server.{len(list(log.parent.glob('server*.log')))}.log"))
        log.touch()
    except OSError as error:
        raise HarnessError(f"Cannot write the server's log in {log.parent}: {error.strerror}.") from None


def scratch_of(served_name: str) -> Path:
    """Return the temporary folder of the server that we gave this name."""
    folder = tempfile.gettempdir()
    return Path(folder if len(os.fsencode(folder)) <= _LONGEST_TEMPORARY_FOLDER else "/tmp", served_name)
