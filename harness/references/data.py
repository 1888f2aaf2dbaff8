"""What a model should compute, as it is stored."""

from pathlib import Path
from typing import Final, Literal

from pydantic import BaseModel, ValidationError

from harness.errors import HarnessError
from harness.files import write_atomically

FORMAT: Final = 1
DEPTH = 8192  # a reference reads no further into the document


class Sample(BaseModel):
    tokens: list[int]
    text: str


class Reference(BaseModel):
    format: Literal[1]
    source: str  # in words, for messages and the record
    noise: float
    tokens: list[int]  # of the document
    logprobs: dict[int, float]  # by position
    samples: list[Sample]  # greedy answers to the first openings
    # Only in recorded references, and not in those that release 0.1.0 recorded.
    emulated: bool = False
    noise_range: tuple[float, float] | None = None  # the model's floor and ceiling
    reroutes: bool = False

    @classmethod
    def load(cls, path: Path) -> "Reference":
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError, ValidationError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise HarnessError(
                f"{path} is not a reference: {cause}. Delete it to have it made again."
            ) from None

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json() + "\n")
