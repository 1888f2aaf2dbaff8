"""The interface of a platform: the hardware that a run uses."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import HarnessError

# The chip of a run on the emulated device, so that it shares no figure with a real one.
EMULATED = "emulated"


@dataclass(frozen=True)
class Options:
    """What the user said about the platform and the engine. None leaves it to detection."""

    backend: str | None = None
    engine_python: Path | None = None
    release: str | None = None
    soc: str | None = None
    cold: bool = False
    planning_only: bool = False  # `plan` and `lint`: assume what cannot be detected, and say so
    emulate: bool = False


@dataclass(frozen=True)
class Card:
    """One device that a case can lease."""

    id: int  # logical, as the engine is told
    lock_name: str  # physical, so the same in every container on the host
    memory_mb: int
    used_mb: int = 0
    busy: bool = False
    healthy: bool = True


@dataclass
class Diagnosis:
    """A host as `doctor` shows it. What was not found stays empty, and has a line in ``problems``."""

    backend: str
    soc: str | None = None
    devices: list[Card] = field(default_factory=list)
    python: str | None = None
    release: str | None = None
    versions: dict[str, str | None] = field(default_factory=dict)
    expected_versions: dict[str, str] = field(default_factory=dict)
    graphs: list[str] = field(default_factory=list)
    max_sleep_level: int | None = None  # of the stock stack, without the harness's worker
    problems: list[str] = field(default_factory=list)  # these stop a run
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def catch_problem(self) -> Iterator[None]:
        """Record an error in this block as a problem, and go on, so that it hides no other."""
        try:
            yield
        except HarnessError as error:
            self.problems.append(str(error))


class Platform(ABC):
    """One kind of hardware. Creating one reads nothing, so `doctor` can examine a broken host."""

    name: str  # as `--backend` and a matrix's `backend:` give it
    emulated: bool = False
    stall_seconds: float = 300.0  # without progress, after which a server counts as frozen
    stop_grace_seconds: float = 3.0  # from SIGTERM to SIGKILL
    cases_at_once: int | None = None  # if fewer than the cards would hold
    sleep_frees_memory: bool = False  # so a worker's used memory can prove a sleep

    def __init__(self, options: Options) -> None:
        self._options = options

    @property
    def soc(self) -> str | None:
        """Return the chip family that `socs:` is compared with."""
        return None

    @property
    def chip(self) -> str | None:
        """Return the chip that records and durations are kept under."""
        return EMULATED if self.emulated else self.soc

    @property
    def baseline_chip(self) -> str:
        """Return the chip's name in a baseline's key, which is "cpu" where there is none."""
        return self.chip or self.name

    @abstractmethod
    def cards(self) -> list[Card]:
        """Return the host's cards as they are now. A broken driver is a HarnessError."""

    @abstractmethod
    def examine(self) -> Diagnosis:
        """Return the chip and the devices, with what is wrong with them."""
