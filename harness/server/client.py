"""HTTP to a server on loopback. It is `http.client` because that heeds no proxy variable."""

import contextlib
import http.client
import json
import socket
from typing import Any

from harness.secrets import hide, secret_pattern
from harness.server.errors import RequestFailed, request_error

# How a request fails when nobody answers it.
NO_ANSWER = (OSError, http.client.HTTPException)


class Client:
    """Thread-safe. Each request has its own connection, so none can meet one that the server has let go."""

    def __init__(self, port: int, secrets: str = secret_pattern({})) -> None:
        self._secrets = secrets
        self._port = port
        self._open: set[http.client.HTTPConnection] = set()

    def request(
        self, method: str, path: str, body: object = None, *, rank: int | None = None, timeout: float
    ) -> Any:
        headers = {"Content-Type": "application/json"}
        if rank is not None:
            headers["X-data-parallel-rank"] = str(rank)
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=timeout)
        self._open.add(connection)
        try:
            connection.request(method, path, None if body is None else json.dumps(body).encode(), headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        finally:
            self._open.discard(connection)
            connection.close()
        if response.status >= 400:
            raise request_error(path, response.status, hide(self._secrets, text))
        return json.loads(text) if text and "json" in response.getheader("Content-Type", "") else text

    def peek(self, path: str, timeout: float) -> Any:
        """None if the server cannot answer."""
        try:
            return self.request("GET", path, timeout=timeout)
        except (*NO_ANSWER, RequestFailed):
            return None

    def hang_up(self) -> None:
        """Ends every request that is waiting."""
        for connection in list(self._open):
            with contextlib.suppress(OSError, AttributeError):  # it has just ended
                connection.sock.shutdown(socket.SHUT_RDWR)
