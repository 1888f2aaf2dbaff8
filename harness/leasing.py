"""The cards of a run's cases, and their turns on the host."""

import argparse
import logging
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from harness.cards.dispatcher import Dispatcher
from harness.cards.leases import HostLock, Lease
from harness.cards.packing import width_of_two
from harness.cards.scheduler import Grant, job_for
from harness.engines.engine import Engine
from harness.matrix.case import Case
from harness.selection import AGAINST, TIMING, Selection
from harness.services.attached import AttachedDeployment
from harness.services.deployment import Deployment

logger = logging.getLogger(__name__)


class Leasing(ExitStack):
    """Gets each case its cards: from the controller in a worker, and else from the host."""

    def __init__(self, engine: Engine, option: argparse.Namespace, selection: Selection) -> None:
        super().__init__()
        self.grants: dict[str, Grant] = {}  # by case ID: what the controller has leased for this worker
        self.lock = HostLock(logger.info)  # shared while this process works, so nothing is timed meanwhile
        self.callback(self.lock.release)
        self._engine = engine
        self._option = option
        self._selection = selection

    @cached_property
    def dispatcher(self) -> Dispatcher:
        dispatcher = Dispatcher(self._engine.platform, self._option.cards, logger.info)
        return self.enter_context(closing(dispatcher))

    def width(self, case: Case) -> int:
        """Return how many cards to lease: enough for both builds, if they are timed and the host has them."""
        both = width_of_two(case.cards)
        if {AGAINST, TIMING} <= self._selection.needs[case] and self.dispatcher.can_hold(both):
            return both
        return case.cards

    def deploy(self, case: Case, folder: Path) -> Deployment:
        """Return the case's deployment, still empty, once its cards are free."""
        if self._option.url:
            return AttachedDeployment(case, folder, self._option.url, self._option.may_control)
        return Deployment(case, self._lease(case), folder)

    def _lease(self, case: Case) -> Lease:
        if case.id in self.grants:
            return self.grants[case.id].join()
        job = job_for(case, self._engine, self.dispatcher.capacity, self.width(case))
        return self.dispatcher.wait_for(job)
