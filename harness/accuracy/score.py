"""One metric of one task on one server, as the run's record keeps it."""

from typing import Literal

from pydantic import BaseModel

from harness.matrix.tasks import DEFAULT_DROP

Against = Literal["baseline", "published", "before sleep", "other build"]


class Score(BaseModel):
    """A measured score, what it was compared with, and the result."""

    task: str
    metric: str
    score: float
    baseline: float | None = None  # over the same items
    against: Against | None = None  # what `baseline` is
    threshold: float | None = None  # the worst score that passes, where items are not paired
    interval: tuple[float, float] | None = None  # 95%, of score minus baseline
    items_used: int
    items_total: int
    lost: int = 0
    gained: int = 0
    drop: float = DEFAULT_DROP  # the loss that the task asks the gate to see
    smallest_drop: float | None = None
    passed: bool
    answers: str | None = None  # the per-item file, relative to the case's folder
    recorded: str | None = None  # likewise, the baseline that `baseline accept` would write

    def __str__(self) -> str:
        subject = f"{self.task} {self.metric}: {self.score:.4f}"
        items = f"on {self.items_used:,} of {self.items_total:,} items"
        if self.baseline is None:
            return f"{subject} {items}"
        text = f"{subject} against {self.baseline:.4f} ({self.against}) {items}"
        if self.recorded:
            return f"{text}; recorded, not judged"
        if self.threshold is None:
            text += f"; {self.lost} lost, {self.gained} gained"
        else:
            text += f"; the limit is {self.threshold:.4f}"
        if self.smallest_drop is None:
            return f"{text}; could see only a collapse"
        return f"{text}; could see a drop of {self.smallest_drop:.3f}"
