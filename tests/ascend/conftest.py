import pytest

from harness.engines.detect import open_engine
from harness.matrix.loading import read_matrix
from harness.planning.planner import Planner
from harness.platforms.platform import Options


@pytest.fixture
def plan(tmp_path):
    """Gives the backend, and every case of a matrix with these axes."""

    def make(axes, release="0.23.0", soc="a2", more=""):
        path = tmp_path / "matrix.yaml"
        path.write_text(f"backend: ascend\ncover: all\naxes: {{{axes}}}\n{more}")
        engine = open_engine(Options("ascend", release=release, soc=soc))
        return engine, Planner([read_matrix(path)], engine, None).plan("pr")

    return make
