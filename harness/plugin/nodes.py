"""Makes a run the leader of a group of hosts. Only `npu-matrix nodes join` loads it."""

import pytest

from harness.engines.engine import Engine
from harness.services.multinode.leader import GroupStarter
from harness.services.multinode.member import Member


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--port", type=int, help="where the leader listens")
    parser.addoption("--wait", type=float, help="seconds for the followers to join")


def pytest_matrix_starter(config: pytest.Config, engine: Engine) -> GroupStarter:
    return GroupStarter(engine, Member.from_environment(config.option.port, config.option.wait))
