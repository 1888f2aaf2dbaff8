"""The HTTP client, against a server in this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.secrets import secret_pattern
from harness.services.client import Client
from harness.services.errors import RequestFailed


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    answered = False  # on this connection

    def do_POST(self):
        self.server.asked.append((self.path, self.client_address))
        if self.path == "/hold":
            self.server.holding.set()
            self.server.go_on.wait(20)
        if self.path in ("/drop", "/hold") or (self.path == "/idle" and self.answered):
            self.close_connection = True
            return
        self.answered = True
        self.send_response(400 if self.path == "/bad" else 200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if self.path == "/events":
            self.write(b": a comment\r\n\r\ndata: one\r\n\r\ndata: \xe5\xbe")
            self.server.go_on.wait(20)
            self.server.finished.set()
            self.write(b"\xae\n\ndata: [DONE]\n\n")
        else:
            self.write(b"said hf_abcdefgh")
        self.write(b"")

    def write(self, chunk):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def log_message(self, *_):
        pass


@pytest.fixture
def listener():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.asked = []
        listener.holding, listener.go_on, listener.finished = (threading.Event() for _ in range(3))
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        yield listener
        listener.go_on.set()
        listener.shutdown()


@pytest.fixture
def client(listener):
    client = Client(listener.server_port, secret_pattern({"HF_TOKEN": "hf_abcdefgh"}))
    yield client
    client.hang_up()


def post(client, path):
    return client.request("POST", path, timeout=20)


def test_requests_share_a_connection_and_an_error_has_no_secret(client, listener):
    post(client, "/")
    with pytest.raises(RequestFailed, match=r"HTTP 400: said \*\*\*$"):
        post(client, "/bad")
    post(client, "/")
    assert len({address for _, address in listener.asked}) == 1


def test_a_kept_connection_that_the_server_closes_is_replaced(client):
    assert post(client, "/") == post(client, "/idle")


def test_a_request_on_a_new_connection_is_never_sent_twice(client, listener):
    with pytest.raises(OSError, match="without response"):
        post(client, "/drop")
    assert len(listener.asked) == 1


def test_an_event_arrives_before_the_answer_ends(client, listener):
    events = client.stream("/events", None, timeout=20)
    assert next(events) == "one"
    assert not listener.finished.is_set()
    listener.go_on.set()
    assert list(events) == ["微", "[DONE]"]


def test_hanging_up_ends_a_waiting_request_and_refuses_later_ones(client, listener):
    post(client, "/")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(post, client, "/hold")
        assert listener.holding.wait(20)
        client.hang_up()
        assert isinstance(waiting.exception(10), OSError)
    with pytest.raises(OSError, match="hung up"):
        post(client, "/")
    assert [path for path, _ in listener.asked] == ["/", "/hold"]
