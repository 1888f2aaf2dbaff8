"""Mooncake's transfer engine, which copies between the registered memory of two workers. Here it uses TCP."""

import ctypes
import socket
import socketserver
import struct
import threading
from collections.abc import Sequence

_REQUEST = struct.Struct("?QQ")  # whether it writes, an address and a length
_SECONDS = 60
_FAILED = -1


class TransferEngine:
    """Like the real one, it returns a negative status, and refuses memory that was not registered."""

    def __init__(self) -> None:
        self._registered: dict[int, int] = {}  # the size at each address

    def initialize(self, host: str, metadata_server: str, protocol: str, device: str) -> int:
        engine = self

        class Peer(socketserver.StreamRequestHandler):
            disable_nagle_algorithm = True

            def handle(self) -> None:
                while header := self.rfile.read(_REQUEST.size):
                    writes, address, length = _REQUEST.unpack(header)
                    if not engine._holds(address, length):
                        return
                    if writes:
                        ctypes.memmove(address, self.rfile.read(length).ljust(length), length)
                    self.wfile.write(b"\0" if writes else ctypes.string_at(address, length))

        self._server = socketserver.ThreadingTCPServer((host.partition(":")[0], 0), Peer)
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return 0

    def get_rpc_port(self) -> int:
        return self._server.server_address[1]

    def register_memory(self, address: int, size: int, location: str = "") -> int:
        self._registered[address] = size
        return 0

    def batch_transfer_sync_read(
        self, peer: str, local: Sequence[int], remote: Sequence[int], lengths: Sequence[int]
    ) -> int:
        return self._transfer(peer, local, remote, lengths, writes=False)

    def batch_transfer_sync_write(
        self, peer: str, local: Sequence[int], remote: Sequence[int], lengths: Sequence[int]
    ) -> int:
        return self._transfer(peer, local, remote, lengths, writes=True)

    def _holds(self, address: int, length: int) -> bool:
        ranges = self._registered.items()
        return any(start <= address and address + length <= start + size for start, size in ranges)

    def _transfer(
        self, peer: str, local: Sequence[int], remote: Sequence[int], lengths: Sequence[int], *, writes: bool
    ) -> int:
        host, _, port = peer.rpartition(":")
        try:
            with (
                socket.create_connection((host, int(port)), _SECONDS) as link,
                link.makefile("rb") as answers,
            ):
                for ours, theirs, length in zip(local, remote, lengths, strict=True):
                    if not self._holds(ours, length):
                        return _FAILED
                    sent = ctypes.string_at(ours, length) if writes else b""
                    link.sendall(_REQUEST.pack(writes, theirs, length) + sent)
                    expected = 1 if writes else length
                    answer = answers.read(expected)
                    if len(answer) < expected:
                        return _FAILED
                    if not writes:
                        ctypes.memmove(ours, answer, length)
        except OSError:
            return _FAILED
        return 0
