"""The interface of an engine: one build of vLLM, on one platform."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version

from harness.engines.evidence import Evidence
from harness.engines.launch import Launch, LaunchContext
from harness.engines.rules import Rule
from harness.errors import Finding
from harness.matrix.case import Case, Layer
from harness.platforms.platform import Diagnosis, Options, Platform
from harness.terminal import Progress


def versions_text(versions: Mapping[str, str]) -> str:
    """Return what `Engine.describe` gave, for a line of text."""
    return ", ".join(f"{name} {value}" for name, value in versions.items())


class Engine(ABC):
    """One build of vLLM. Planning asks it for rules and launches, and a run starts its interpreter."""

    platform: Platform
    release: Version | None = None  # what `releases:` is compared with
    warm_start: bool = False  # may be forked from an interpreter that has imported the engine
    honours_rank_pin: bool = True  # the X-data-parallel-rank header
    mixes_token_masks: bool = True  # requests with different `allowed_token_ids` can share a batch
    wake_refusal: str = ""  # what the engine says when it refuses to wake

    @abstractmethod
    def __init__(self, options: Options, platform: Platform) -> None:
        """Find the build that the options name. Raise a HarnessError if a run could not use it."""

    def lacks(self, feature: str) -> bool:
        """Return whether this build is known to lack a feature that ascend/releases.yaml names."""
        return False

    @classmethod
    @abstractmethod
    def examine(cls, options: Options, diagnosis: Diagnosis) -> None:
        """Add the installation to `doctor`'s diagnosis, even where it is too broken to open."""

    def precision(self, case: Case) -> str:
        """Return the coarsest dtype that the engine rounds this case's activations to."""
        return case.dtype

    # Planning: needs no installation and no card.

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Return the versions, fingerprint and chip, for headers and records. Assumed ones are marked."""

    @abstractmethod
    def rules(self) -> Sequence[Rule]:
        """Return this engine's rules. The planner adds `VLLM_RULES` and the count of cards."""

    @abstractmethod
    def launch(self, case: Case, context: LaunchContext) -> Launch:
        """Return the case's command and variables. Must be quick: the planner calls it for every case.

        A pair has a launch for each of its servers: see `harness.engines.pair`.
        """

    @abstractmethod
    def lint(self, layers: Sequence[Layer]) -> dict[Layer, list[Finding]]:
        """Return the settings that this engine does not read, for each layer that has any."""

    @abstractmethod
    def estimate_seconds(self, case: Case) -> float:
        """Guess how long the case holds its cards. Used until a duration has been recorded."""

    # Running.

    @property
    @abstractmethod
    def python(self) -> Path:
        """Return the interpreter that has this build."""

    @abstractmethod
    def prepare(self, progress: Progress) -> None:
        """Check, once and before any card is leased, that the engine can start here."""

    @abstractmethod
    def fetch_model(self, case: Case, progress: Progress) -> Path:
        """Return the folder of the case's weights. Download or generate them if they are missing."""

    @abstractmethod
    def verify(self, case: Case, workers: Sequence[Evidence]) -> list[str]:
        """Return each way in which the graph mode or weight format differs from the label, or is unproven."""

    @abstractmethod
    def reload_calls(self, case: Case, weights: Path) -> list[dict[str, Any]]:
        """Return the /collective_rpc bodies that load a checkpoint after the weights were dropped."""
