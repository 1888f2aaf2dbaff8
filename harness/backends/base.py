"""The one interface behind which backends differ."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from harness.backends.node import Node
from harness.backends.rules import Rule
from harness.lint.finding import Finding
from harness.matrix.case import Case, Layer

# The chip of a run on the emulated device, so that it shares no figure with a real one.
EMULATED = "emulated"

# Shows the user one line about work under way.
Progress = Callable[[str], None]

# What one worker reported about itself; see `npu_matrix_engine.probe`.
Evidence = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """What the user said about the engine. None leaves it to detection."""

    backend: str | None = None
    engine_python: Path | None = None
    release: str | None = None
    soc: str | None = None
    cold: bool = False
    planning_only: bool = False  # `plan` and `lint`: assume what cannot be detected, and say so
    emulate: bool = False


@dataclass(frozen=True)
class Card:
    id: int  # logical, as the engine is told
    lock_name: str  # physical, so the same in every container on the host
    memory_mb: int
    used_mb: int = 0
    busy: bool = False
    healthy: bool = True


@dataclass(frozen=True)
class Site:
    """What one launch is given to itself."""

    cards: tuple[int, ...]
    port: int
    served_name: str  # unique, so that an answer proves which server gave it
    model_path: str
    scratch: Path  # working directory, sockets, caches and evidence; removed with the case
    node: Node | None = None  # this host's part, when the case spans several

    @classmethod
    def example(cls, case: Case) -> "Site":
        """Stands in where nothing is launched: in plans, and to tell whether two launches are the same."""
        model_path = case.model.source or f"generated/{case.model.generated}"
        return cls(tuple(range(case.cards)), 8000, "npu-matrix", model_path, Path("/tmp/npu-matrix"))


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...]  # begins "vllm", "serve"; the server runs it with the engine's interpreter
    env: Mapping[str, str]  # over the inherited environment
    unset: tuple[str, ...] = ()  # inherited variables that would defeat the case
    read_late: tuple[
        str, ...
    ] = ()  # variables that no import reads, so a warm interpreter can take them later


class Backend(ABC):
    name: str
    release: Version | None = None  # what `releases:` is held against
    soc: str | None = None  # what `socs:` is held against
    emulated: bool = False
    warm_start: bool = False  # may be forked from an interpreter that has imported the engine
    stall_seconds: float = 300.0  # without progress, after which a server counts as frozen
    stop_grace_seconds: float = 3.0  # from SIGTERM to SIGKILL
    cases_at_once: int | None = None  # if fewer than the cards would hold
    sleep_frees_memory: bool = False  # so a worker's used memory can prove a sleep
    honours_rank_pin: bool = True  # the X-data-parallel-rank header
    wake_refusal: str = ""  # what the engine says when it refuses to wake

    @property
    def chip(self) -> str | None:
        """Return the chip that records, baselines and durations are kept under."""
        return EMULATED if self.emulated else self.soc

    def precision(self, case: Case) -> str:
        """Return the coarsest dtype that the engine rounds this case's activations to."""
        return case.dtype

    # Planning: needs no engine and no card.

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Versions and chip for headers and records. What was assumed says so."""

    @abstractmethod
    def rules(self) -> Sequence[Rule]:
        """Beyond `VLLM_RULES` and the count of cards, which the planner applies itself."""

    @abstractmethod
    def launch(self, case: Case, site: Site) -> Launch:
        """Pure and quick: the planner calls it for every case."""

    @abstractmethod
    def lint(self, layers: Sequence[Layer]) -> dict[Layer, list[Finding]]:
        """The findings in those of the layers that have any."""

    @abstractmethod
    def estimate_seconds(self, case: Case) -> float:
        """A guess at how long the case holds its cards, until a duration has been recorded."""

    # Running.

    @property
    @abstractmethod
    def engine_python(self) -> Path: ...

    @abstractmethod
    def cards(self) -> list[Card]:
        """The host's cards as they are now. A broken driver is a HarnessError."""

    @abstractmethod
    def prepare(self, progress: Progress) -> None:
        """Check, once and before any card is leased, that an engine can start here."""

    @abstractmethod
    def fetch_model(self, case: Case, progress: Progress) -> Path:
        """The folder of the case's weights, downloaded or generated if need be."""

    @abstractmethod
    def disprove(self, case: Case, workers: Sequence[Evidence], log: Path) -> list[str]:
        """Each way in which the graph mode or weight format is not the label's, or is unproven."""

    @abstractmethod
    def reload_calls(self, case: Case, weights: Path) -> list[dict[str, Any]]:
        """The /collective_rpc bodies that load a checkpoint into workers whose weights were dropped."""


def worker_name(worker: Evidence) -> str:
    return f"DP rank {worker['dp_rank']}, worker {worker['rank']}"


def option_arguments(options: Mapping[str, Any]) -> list[str]:
    """`vllm serve` options as its command line spells them."""
    arguments = []
    for name, value in options.items():
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        else:
            items = value if isinstance(value, list) else [value]
            words = (
                json.dumps(item, sort_keys=True) if isinstance(item, dict) else str(item) for item in items
            )
            arguments += [f"--{name}", *words]
    return arguments
