"""What the user asked of one run."""

import argparse
import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.accuracy.plan import AccuracyConfig
from harness.engines.engine import Engine
from harness.files import nearby
from harness.folders import own_folders
from harness.matrix.case import Case
from harness.planning.options import ENGINE_OPTIONS, OPTIONS, SPEED_OPTIONS, to_argv
from harness.speed.config import DEFAULT_SECONDS, DEFAULT_SLOWDOWN, SpeedConfig


def new_run_folder() -> Path:
    """Return a folder for a run that names none. It is not made yet."""
    return Path("results", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


@dataclass(frozen=True)
class RunConfig:
    """The options of a run, and what follows from them."""

    option: argparse.Namespace  # see `planning.options`
    folder: Path
    command: Sequence[str]  # how a command that runs a case again begins
    planning_only: bool = False
    planned_cards: int | None = None  # in a worker: the controller's count, so that both plan alike

    def count_cards(self, engine: Engine, hosts: int) -> int | None:
        """Return how many cards the plan may use, or None for any number."""
        limit: int | None = self.option.cards
        if self.planned_cards or self.planning_only or self.option.url:
            return self.planned_cards or limit
        # Busy and unhealthy cards count, so that the plan does not shrink in silence.
        present = len(engine.platform.cards())
        return min(present, limit or present) * hosts

    def reproduce(self, case: Case) -> str:
        """Return the command that runs this case again as it ran here."""
        words = [*self.command, "--case", case.id]
        if self.option.matrix:
            words.append(f"--matrix={nearby(case.matrix.path)}")
        words += self._arguments(
            *ENGINE_OPTIONS,
            *SPEED_OPTIONS,
            "--tier",
            "--baselines",
            "--cold",
            "--record",
            "--url",
            "--may-control",
        )
        return shlex.join(words)

    def accuracy(self, case: Case, engine: Engine) -> AccuracyConfig:
        """Return what the options mean for the case's tasks."""
        return AccuracyConfig(
            run_folder=self.folder,
            baselines=self.option.baselines,
            chip=engine.platform.baseline_chip,
            recording=self.option.record,
            every_item=self.option.tier == "weekly",
            how_to_record=self._how_to_record(case),
            versions=engine.describe() if self.option.record else {},  # it reads all the engine's code
            against_build=bool(self.option.against),
        )

    def speed(self, case: Case, engine: Engine) -> SpeedConfig:
        """Return what the options mean for the case's speed checks."""
        return SpeedConfig(
            slowdown=self.option.slowdown / 100 if self.option.slowdown else DEFAULT_SLOWDOWN,
            seconds=self.option.speed_seconds or DEFAULT_SECONDS,
            baselines=self.option.baselines,
            chip=engine.platform.baseline_chip,
            recording=self.option.record,
            how_to_record=self._how_to_record(case),
        )

    def _how_to_record(self, case: Case) -> str:
        accept = ["npu-matrix", "baseline", "accept", "results/latest", *self._arguments("--baselines")]
        return f"  {self.reproduce(case)} --record\n  {shlex.join(accept)}"

    def _arguments(self, *names: str) -> list[str]:
        """Return those of the options that differ from their defaults, with short paths."""
        words = []
        for name in names:
            for word in to_argv(self.option, name):
                value = word.partition("=")[2]
                if Path(value).is_absolute():
                    value = str(nearby(Path(value)))
                    word = f"{name}={value}"
                if value not in (OPTIONS[name].get("default"), str(own_folders().baselines)):
                    words.append(word)
        return words
