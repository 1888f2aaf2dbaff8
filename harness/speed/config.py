"""What a run's options mean for the speed checks of one case."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_SLOWDOWN = 0.05
DEFAULT_SECONDS = 240


@dataclass(frozen=True)
class SpeedConfig:
    slowdown: float  # the share that the gates must see
    seconds: float  # the most that two builds' rounds may take
    baselines: Path
    chip: str
    recording: bool
    how_to_record: str
