"""The harness's side of warm starts; see `npu_matrix_engine.fork_server`."""

import errno
import hashlib
import json
import socket
from pathlib import Path

from harness.errors import HarnessError
from harness.services.tree import detach

_MOST_HELD = 3  # one for each NZ mode; each takes about 800 MB
_ATTEMPTS = 1000


class WarmInterpreters:
    """One interpreter for each environment, so that what the engine reads at import is honoured.

    An interpreter lives for as long as any process of the run keeps a connection to it.
    """

    def __init__(self, run: str) -> None:
        self._run = run
        self._held: dict[str, socket.socket] = {}  # the least recently used first

    def hold(self, python: Path, env: dict[str, str]) -> None:
        address = self._address(python, env)
        connection = _connect(address, python, env)
        if earlier := self._held.pop(address, None):
            earlier.close()
        self._held[address] = connection
        if len(self._held) > _MOST_HELD:
            self._held.pop(next(iter(self._held))).close()

    def new_supervisor(self, python: Path, env: dict[str, str]) -> socket.socket:
        """The channel to a supervisor that will run its order in a fork of the interpreter."""
        self.hold(python, env)
        return _connect(self._address(python, env), python, env)

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()

    def _address(self, python: Path, env: dict[str, str]) -> str:
        """In the abstract namespace, which leaves no file behind."""
        key = json.dumps([self._run, str(python), env], sort_keys=True)
        return f"\0npu-matrix-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def _connect(address: str, python: Path, env: dict[str, str]) -> socket.socket:
    """Of several processes that want the same interpreter, the one that binds its address starts it."""
    for _ in range(_ATTEMPTS):
        with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as connection:
            try:
                listener.bind(address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                if connection.connect_ex(address) == 0:
                    return connection.dup()
                continue  # it is just coming up, or just going
            listener.listen()
            connection.connect(address)
            detach([str(python), "-m", "npu_matrix_engine.fork_server"], listener, env)
            return connection.dup()
    raise HarnessError("The warm interpreter accepts no connection. Try --cold.")
