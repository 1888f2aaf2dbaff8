"""HTTP to one server."""

import contextlib
import json
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection

from harness.secrets import hide, secret_pattern
from harness.services.errors import RequestFailed, request_error

_MOST_KEPT = 1024  # connections
_URL_LOGINS = secret_pattern({})


class Client:
    """Sends requests from any thread, over kept connections. It heeds no proxy variable.

    An error status raises `RequestFailed`. No answer raises `OSError`.
    """

    def __init__(self, port: int, secrets: str = _URL_LOGINS, host: str = "127.0.0.1") -> None:
        self.url = f"http://{host}:{port}"
        self._secrets = secrets
        self._adapter = _Adapter()
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.mount("http://", self._adapter)

    def request(
        self, method: str, path: str, body: object = None, *, rank: int | None = None, timeout: float
    ) -> Any:
        """Return the answer as decoded JSON, or else as text."""
        with self._send(method, path, body, rank, timeout) as response:
            text = response.content.decode(errors="replace")
        if text and "json" in response.headers.get("Content-Type", ""):
            return json.loads(text)
        return text

    def stream(self, path: str, body: object, *, rank: int | None = None, timeout: float) -> Iterator[str]:
        """Yield the data of each server-sent event as it comes."""
        with self._send("POST", path, body, rank, timeout) as response:
            for line in response.iter_lines(chunk_size=None):
                if line.startswith(b"data:"):
                    yield line.removeprefix(b"data:").strip().decode(errors="replace")

    def send_unread(self, path: str, body: object, *, rank: int | None, timeout: float) -> HTTPConnection:
        """Post on a connection of its own, and return that without waiting for an answer."""
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=timeout)
        connection.request("POST", path, json.dumps(body).encode(), _headers(rank))
        return connection

    def peek(self, path: str, timeout: float) -> Any:
        """Return the answer to a GET, or None if the server cannot give one."""
        try:
            return self.request("GET", path, timeout=timeout)
        except (OSError, RequestFailed):
            return None

    def hang_up(self) -> None:
        """End every request that is waiting, and refuse all later ones."""
        self._adapter.hang_up()
        self._session.close()

    def _send(
        self, method: str, path: str, body: object, rank: int | None, timeout: float
    ) -> requests.Response:
        headers = _headers(rank)
        data = None
        if body is not None:
            data = json.dumps(body).encode()
        url = self.url + path
        response = self._session.request(
            method, url, data=data, headers=headers, timeout=timeout, stream=True, allow_redirects=False
        )
        if response.status_code >= 400:
            text = response.content.decode(errors="replace")
            raise request_error(path, response.status_code, hide(self._secrets, text))
        return response


def _headers(rank: int | None) -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if rank is not None:
        headers["X-data-parallel-rank"] = str(rank)
    return headers


class _Adapter(HTTPAdapter):
    """Knows its sockets, since requests has no way to end a request from another thread."""

    def __init__(self) -> None:
        super().__init__(pool_maxsize=_MOST_KEPT)
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._hung_up = False
        self._lock = threading.Lock()
        self._this_thread = threading.local()
        adapter = self

        class Connection(HTTPConnection):
            def connect(self) -> None:
                adapter._this_thread.connected = True
                super().connect()
                adapter._note(self.sock)

        class Pool(HTTPConnectionPool):
            ConnectionCls = Connection

        self.poolmanager.pool_classes_by_scheme = {"http": Pool}

    def send(self, *args: Any, **kwargs: Any) -> requests.Response:
        """Send again if a kept connection fails: a server closes idle ones, and may do so just as we send."""
        while True:
            self._this_thread.connected = False
            try:
                return super().send(*args, **kwargs)
            except requests.ConnectionError:
                if self._this_thread.connected or self._hung_up:
                    raise

    def hang_up(self) -> None:
        with self._lock:
            self._hung_up = True
            for each in self._sockets:
                with contextlib.suppress(OSError):  # it is closed already
                    each.shutdown(socket.SHUT_RDWR)

    def _note(self, connected: socket.socket) -> None:
        with self._lock:
            if self._hung_up:
                raise ConnectionAbortedError("The client has hung up.")
            self._sockets.add(connected)
