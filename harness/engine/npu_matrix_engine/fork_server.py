"""Imports the engine once, then forks a supervisor for each connection that sends an order.

It exits when its last connection closes, so it ends with the run however the run ends.
"""

from __future__ import annotations

import os
import runpy
import select
import signal
import socket
import struct
import sys
import tempfile
import threading

from npu_matrix_engine.supervisor import supervise


class _Lobby:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._connections: dict[int, socket.socket] = {}

    def attend(self, *, take_orders: bool) -> socket.socket | None:
        """Admits and drops connections. Gives one that has an order waiting."""
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        for descriptor in self._connections:
            poller.register(descriptor, select.POLLRDHUP | (select.POLLIN if take_orders else 0))
        events = poller.poll(100)
        if not events and not self._connections:
            os._exit(0)
        for descriptor, event in events:
            if descriptor == self._listener.fileno():
                self._admit(self._listener.accept()[0])
            elif event == select.POLLIN:
                return self._connections.pop(descriptor)
            else:
                self._connections.pop(descriptor).close()
        return None

    def close(self) -> None:
        for connection in (self._listener, *self._connections.values()):
            connection.close()

    def _admit(self, connection: socket.socket) -> None:
        # An abstract address has no permissions, and an order runs code as this user.
        _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user == os.geteuid():
            self._connections[connection.fileno()] = connection
        else:
            connection.close()


def _import_engine(lobby: _Lobby) -> None:
    imported = threading.Event()

    def attend() -> None:  # the run may end meanwhile
        while not imported.is_set():
            lobby.attend(take_orders=False)

    attendant = threading.Thread(target=attend, daemon=True)
    attendant.start()
    from npu_matrix_engine.preload import preload

    preload()
    imported.set()
    attendant.join()


def _fork_for_an_order(lobby: _Lobby) -> socket.socket:
    """Returns in each child, with its channel."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # has the kernel reap them
    while True:
        if channel := lobby.attend(take_orders=True):
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                lobby.close()
                return channel
            channel.close()


def main() -> None:
    os.setsid()  # out of reach of the terminal's Ctrl-C
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.set_inheritable(False)
    lobby = _Lobby(listener)
    given = set(os.environ)
    _import_engine(lobby)
    order = supervise(_fork_for_an_order(lobby))

    # The rest of the order's environment is this process's own, with whatever the import has changed.
    os.environ.update({name: value for name, value in order["env"].items() if name not in given})
    tempfile.tempdir = None
    _, _, module, *arguments = order["command"]
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
