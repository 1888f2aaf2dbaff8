import os
from pathlib import Path

import pytest
from hypothesis import settings

from harness.testing import StandinHost
from tests.plugin.project import project  # noqa: F401

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("repeatable")


@pytest.fixture
def standin_host(tmp_path):
    """Eight idle A2 cards."""
    return StandinHost(tmp_path / "host")


@pytest.fixture(scope="session")
def samples():
    """Third-party data that is not part of the project."""
    if not (folder := os.environ.get("NPU_MATRIX_SAMPLES")):
        pytest.skip("NPU_MATRIX_SAMPLES names no folder of samples")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def _own_state(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # So that the tests neither wait for a real run on this host nor hold one up.
        patch.setenv("NPU_MATRIX_LOCKS", str(tmp_path_factory.mktemp("locks")))
        # Or every pytest that a test starts would keep its last failures in one file there.
        patch.delenv("TOX_ENV_DIR", raising=False)
        # Other installed plugins would slow down each of them, and each of their workers.
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.setenv("PYTEST_PLUGINS", "xdist.plugin,pytest_timeout,harness.plugin.rootdir")
        # Many container images set it. Each of them would then compile every module that it imports.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


def pytest_collection_modifyitems(config, items):
    """These tests download releases of vllm-ascend, so they run only when asked for."""
    for name in ("contract", "emulator"):
        if name not in config.option.markexpr:
            items[:] = [item for item in items if not item.get_closest_marker(name)]
