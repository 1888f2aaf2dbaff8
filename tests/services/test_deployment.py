"""A deployment of several services, on recording fakes."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from harness.cards.leases import Lease
from harness.errors import HarnessError
from harness.services.deployment import MAIN, Deployment

CASE = SimpleNamespace(id="toy", cards=2, roles={})


class WideStarter:
    """Starts servers that each have one other host, and notes what is stopped."""

    def __init__(self):
        self.stopped = []
        self.start_error = None

    def site(self, case, cards, progress):
        return cards

    def spawn(self, case, site, lease_fds, folder):
        ready = Mock(side_effect=self.start_error)
        return Mock(site=site, folder=folder, wait_until_ready=ready, stop=lambda: self.stopped.append(site))

    def spawn_other_hosts(self, server):
        return {"node-1": Mock(stop=lambda: self.stopped.append(f"node of {server.site}"))}


@pytest.fixture
def deployment(tmp_path):
    return Deployment(CASE, Lease((4, 5, 6, 7), ()), tmp_path)


def test_each_server_has_its_own_cards_and_folder_and_stops_alone(deployment, tmp_path):
    starter = WideStarter()
    main = deployment.start(MAIN, starter, CASE)
    other = deployment.start("other", starter, CASE, first_card=2)
    assert (main.site, main.folder) == ((4, 5), tmp_path)
    assert (other.site, other.folder) == ((6, 7), tmp_path / "other")
    deployment.stop("other")
    assert starter.stopped == [(6, 7), "node of (6, 7)"]
    assert list(deployment.services) == ["main", "main/node-1"]


def test_a_server_that_does_not_start_takes_its_other_hosts_with_it(deployment):
    starter = WideStarter()
    starter.start_error = HarnessError("never ready")
    with pytest.raises(HarnessError, match="never ready"):
        deployment.start(MAIN, starter, CASE)
    assert starter.stopped == [(4, 5), "node of (4, 5)"]
    assert not deployment.services


def test_stopping_goes_on_past_a_service_that_will_not_stop(deployment):
    starter = WideStarter()
    deployment.start(MAIN, starter, CASE).stop = Mock(side_effect=HarnessError("outlived SIGKILL"))
    with pytest.raises(HarnessError, match="outlived SIGKILL"):
        deployment.stop()
    assert starter.stopped == ["node of (4, 5)"]
