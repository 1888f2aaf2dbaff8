"""Keeps ports free until a server listens on them."""

import random
import socket
from contextlib import ExitStack, suppress

from harness.errors import HarnessError

# Below Linux's ephemeral ports, and below the 20000 from which Mooncake picks 1000 for each card.
_BLOCKS = range(12000, 20000)
_ATTEMPTS = 100


def reserve(port: int = 0) -> socket.socket:
    """The kernel gives a held port to nobody who asks for a free one, yet vLLM can bind it."""
    with ExitStack() as on_error:
        reservation = on_error.enter_context(socket.socket())
        reservation.bind(("127.0.0.1", port))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        on_error.pop_all()
    return reservation


class PortBlocks(ExitStack):
    """The ports of one pair, held until it stops. Connectors count up from a first port."""

    def stop(self) -> None:
        self.close()

    def take(self, count: int = 1) -> int:
        """Return the first of ``count`` free ports in a row."""
        for _ in range(_ATTEMPTS):
            first = random.SystemRandom().choice(_BLOCKS[:-count])  # a test may have seeded `random`
            with suppress(OSError), ExitStack() as block:
                for port in range(first, first + count):
                    block.enter_context(reserve(port))
                self.push(block.pop_all())
                return first
        raise HarnessError(f"Found no {count} free ports in a row from {_BLOCKS[0]} to {_BLOCKS[-1]}.")
