"""What `npu-matrix doctor` found."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from harness.backends.base import Card
from harness.errors import HarnessError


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
