"""The engine that --against names, for the length of a run."""

import logging
from collections.abc import Collection

from harness.accuracy.evaluator import AccuracyEvaluator, TaskMetrics
from harness.config import RunConfig
from harness.engines.detect import open_other_engine
from harness.engines.engine import Engine, versions_text
from harness.errors import HarnessError
from harness.planning.options import engine_options
from harness.results.record import Run
from harness.selection import TASKS, TIMING
from harness.services.server import Server
from harness.services.starter import Starter
from harness.speed.against import OtherBuild
from harness.speed.builds import OTHER, Builds

logger = logging.getLogger(__name__)


class SecondEngine:
    """Finds the other build on our platform, and measures each case on it."""

    def __init__(self, config: RunConfig, ours: Engine, hosts: int) -> None:
        option = config.option
        if option.record:
            raise HarnessError("--against compares two builds and uses no baseline. Leave out --record.")
        if hosts > 1:
            raise HarnessError("--against cannot start the other build on several hosts. Leave it out.")
        self._config = config
        self._ours = ours
        options = engine_options(option, planning_only=config.planning_only)
        self.engine = open_other_engine(options, option.against, ours.platform)
        self.starter = Starter(self.engine, str(config.folder))

    def describe(self, record: Run) -> None:
        """Add its versions to the run's record."""
        versions = self.engine.describe()
        logger.info("against: %s", versions_text(versions))
        record.versions |= {f"against {name}": value for name, value in versions.items()}
        if versions.get("fingerprint", "unknown") == record.versions.get("fingerprint"):
            record.notices.append("--against names a build with the same code as ours. Was that meant?")
        if self.engine.platform.emulated:
            record.notices.append(
                "Speed was not compared: times on the emulated device say nothing of an NPU."
            )

    def measure(self, builds: Builds, needs: Collection[str]) -> OtherBuild:
        """Return what the case's selected checks will compare ours with."""
        case = builds.case
        builds.starters[OTHER] = self.starter

        def score_tasks(server: Server) -> TaskMetrics:
            if TASKS not in needs:
                return {}
            config = self._config.accuracy(case, self._ours)
            return AccuracyEvaluator(server, config, builds.progress, [], []).measure()

        other = OtherBuild(builds, self._config.speed(case, self._ours))
        other.measure(score_tasks, timed=TIMING in needs)
        return other

    def close(self) -> None:
        self.starter.close()
