"""Speed baselines: what a few launches of one case measured on one chip."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from harness.accuracy.baselines import FORMAT, file_name, find_baseline, read_versioned
from harness.documents import Schema, yaml_text
from harness.files import write_atomically
from harness.matrix.benchmarks import Benchmark
from harness.matrix.case import Case
from harness.secrets import redact
from harness.speed.counters import Counts
from harness.speed.measurement import Metric

Kind = Literal["benchmarks", "counters"]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class SpeedKey(Schema):
    """Unlike answers, speed depends on every setting, so each case has its own baseline."""

    kind: Kind
    model: str
    case: str
    chip: str
    launch: str = Field(description="A hash of the case's settings.")

    @classmethod
    def of(cls, kind: Kind, case: Case, chip: str) -> "SpeedKey":
        # The settings as written, not the command: each release spells that its own way.
        settings = []
        for server in case.roles.values() or [case]:
            settings += [server.serve, server.additional_config, redact(server.env), {"dtype": server.dtype}]
        text = json.dumps(settings, sort_keys=True)
        launch = hashlib.sha256(text.encode()).hexdigest()[:12]
        return cls(kind=kind, model=case.model_name, case=case.id, chip=chip, launch=launch)

    @property
    def path(self) -> Path:
        """Return the file's path within a folder of baselines."""
        return Path(file_name(self.model), self.kind, file_name(f"{self.case}-{self.chip}.yaml"))


class RecordedBenchmark(Schema):
    benchmark: Benchmark
    launches: dict[Metric, Annotated[list[Positive], Field(min_length=2)]] = Field(min_length=1)


class SpeedBaseline(Schema):
    """The contents of a speed baseline's file."""

    format: int = FORMAT
    key: SpeedKey
    recorded: dict[str, str] = Field({}, description="When, and on which versions.")
    benchmarks: list[RecordedBenchmark] = []
    seconds_to_start: list[NonNegativeFloat] = []
    counts: Counts | None = None

    def find(self, name: str) -> RecordedBenchmark | None:
        return next((each for each in self.benchmarks if each.benchmark.name == name), None)

    def save(self, file: Path) -> None:
        write_atomically(file, yaml_text({"format": self.format, **self.model_dump(exclude_defaults=True)}))


def read_speed_baseline(file: Path) -> SpeedBaseline:
    return read_versioned(file).parse(SpeedBaseline)


def find_speed_baseline(key: SpeedKey, folder: Path) -> SpeedBaseline | None:
    """Return the case's baseline in `folder`, or else the packaged one. It may be of another launch."""
    file = find_baseline(key.path, folder)
    return read_speed_baseline(file) if file else None
