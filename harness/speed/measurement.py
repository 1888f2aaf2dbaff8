"""One figure of speed or of work done, as the run's record keeps it."""

from typing import Literal

from pydantic import BaseModel

Metric = Literal[
    "output tokens a second",
    "time to first token",
    "time per token",
    "time of a round",
    "time to start",
    "KV cache capacity",
    "steps",
    "preemptions",
    "prefix cache hits",
    "accepted draft tokens",
]

THROUGHPUT: Metric = "output tokens a second"

Source = Literal["baseline", "published", "other build"]

_HIGHER_IS_BETTER = (
    "output tokens a second",
    "KV cache capacity",
    "prefix cache hits",
    "accepted draft tokens",
)
_UNITS = {
    "time to first token": "ms",
    "time per token": "ms",
    "time of a round": "ms",
    "time to start": "s",
    "KV cache capacity": "tokens",
}


def percent(smallest_slowdown: float) -> str:
    """Return the share as text. From a few noisy launches it can be huge, and its digits mean nothing."""
    return "over 100%" if smallest_slowdown > 1 else f"{smallest_slowdown:.1%}"


class Measurement(BaseModel):
    """A measured figure, what it was compared with, and the result. Shares are fractions: 0.05 is 5%."""

    workload: str  # a benchmark's name, or one such as "decode, batch of 8"
    metric: Metric
    value: float
    baseline: float | None = None
    against: Source | None = None  # what `baseline` is
    outcome: Literal["passed", "failed", "undecided", "not judged"] = "not judged"
    slowdown: float | None = None  # the share by which it is worse than `baseline`; negative if better
    interval: tuple[float, float] | None = None  # of `slowdown`
    smallest_slowdown: float | None = None  # that this comparison could see
    rounds: int = 1
    recorded: str | None = None  # the file that `baseline accept` would keep, relative to the case's folder

    @property
    def unit(self) -> str:
        return _UNITS.get(self.metric, "")

    @property
    def higher_is_better(self) -> bool:
        return self.metric in _HIGHER_IS_BETTER

    def shown(self, value: float) -> str:
        """Return a value of this metric with its unit."""
        number = f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
        return f"{number} {self.unit}".strip()

    def __str__(self) -> str:
        text = f"{self.workload}: {self.metric} {self.shown(self.value)}"
        if self.baseline is not None:
            text += f" against {self.shown(self.baseline)} ({self.against})"
        if self.slowdown:
            text += f", {abs(self.slowdown):.1%} {'worse' if self.slowdown > 0 else 'better'}"
        if self.smallest_slowdown is not None:
            text += f"; could see a slowdown of {percent(self.smallest_slowdown)}"
        return text
