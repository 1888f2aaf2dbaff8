"""Gets a case its cards, in the process that runs it."""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import Any

import pytest

from harness.cards.dispatcher import Dispatcher
from harness.cards.durations import Durations
from harness.cards.leases import Lease, LockFolder
from harness.cards.packing import Job
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.platforms.platform import Card
from harness.plugin.state import state

# The key in a worker's input of the channel on which the controller sends (case ID, grant).
GRANTS = "npu_matrix_grants"
# The fields of each card that the controller has leased for a case, or why it could lease none.
Grant = list[dict[str, Any]] | str

_DISPATCHER = pytest.StashKey[Dispatcher]()
_GRANTS = pytest.StashKey[dict[str, Grant]]()


def lease_for(config: pytest.Config, case: Case) -> Lease:
    if _GRANTS in config.stash:
        return _join(config.stash[_GRANTS][case.id])
    # Only a multi-node case is wider than the host, and its followers lease the rest.
    width = min(case.cards, dispatcher(config).capacity)
    return dispatcher(config).wait_for(Job(case.id, width, Durations(state(config).engine).seconds(case)))


def dispatcher(config: pytest.Config) -> Dispatcher:
    if _DISPATCHER not in config.stash:
        run = state(config)
        config.stash[_DISPATCHER] = Dispatcher(run.engine.platform, config.option.cards, run.progress)
        config.add_cleanup(config.stash[_DISPATCHER].close)
    return config.stash[_DISPATCHER]


@contextlib.contextmanager
def taking_grants(config: pytest.Config, channel: Any) -> Iterator[None]:
    """For the length of a worker's test loop."""
    grants = config.stash[_GRANTS] = {}
    looping = True

    def receive(message: tuple[str, Grant] | None) -> None:
        """In execnet's thread, before the case's checks arrive. None: the controller was interrupted."""
        if message:
            grants[message[0]] = message[1]
        elif looping:
            os.kill(os.getpid(), signal.SIGTERM)  # execnet would let the case run on for five seconds

    channel.setcallback(receive, endmarker=None)
    try:
        yield
    finally:
        looping = False


def _join(grant: Grant) -> Lease:
    if isinstance(grant, str):
        raise HarnessError(grant)
    lease = LockFolder().join([Card(**fields) for fields in grant])
    assert lease, "the controller holds these cards, and a worker does not outlive it"
    return lease
