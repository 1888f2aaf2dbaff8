from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from harness.engines.ascend.release import Release, named_release
from harness.engines.detect import open_engine
from harness.engines.pair import example_launches
from harness.files import SHIPPED
from harness.matrix.loading import load_matrices
from harness.matrix.settings import SOCS
from harness.planning.planner import Planner
from harness.platforms.platform import Options
from tests.contract.sources import RELEASES, source_of


@dataclass
class Published:
    """One release: its source, its vLLM's, and what the shipped matrices launch on it."""

    release: Release
    ascend: Path
    vllm: Path

    def engine(self, soc="a2"):
        engine = open_engine(Options("ascend", release=str(self.release), soc=soc))
        # Launches are checked on 0.12 too, where one fixed line is enough to let them run.
        engine._release = replace(self.release, features=self.release.features | {"prompt_logprobs"})
        return engine

    def launches(self, socs=SOCS):
        for engine in map(self.engine, socs):
            planner = Planner(shipped_matrices(), engine, None)
            for case in planner.plan("pr").cases + planner.plan("nightly").cases:
                for name, launch in example_launches(engine, case).items():
                    yield case.roles.get(name.partition("-")[0], case), launch

    def text(self, files):
        """Of the files that match, under vllm/ or anywhere in the plugin's distribution."""
        root = self.vllm if files.startswith("vllm/") else self.ascend
        return "\n".join(file.read_text(errors="replace") for file in root.glob(files))


def shipped_matrices():
    return [matrix for matrix in load_matrices([SHIPPED / "matrices"]) if matrix.backend == "ascend"]


@pytest.fixture(scope="session", params=RELEASES)
def published(request):
    release = named_release(request.param)
    return Published(
        release, source_of("vllm-ascend", request.param), source_of("vllm", release.stack["vllm"])
    )
