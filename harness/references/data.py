"""What a model should compute, as it is stored."""

from pathlib import Path
from typing import Final, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from harness.errors import HarnessError
from harness.files import write_atomically

FORMAT: Final = 1
DEPTH = 8192  # a reference reads no further into the document

S = TypeVar("S", bound="Stored")


class Sample(BaseModel):
    tokens: list[int]
    text: str


class ImageAnswer(BaseModel):
    prompt: list[int]
    prompt_logprobs: list[float]  # of its last tokens
    tokens: list[int]  # greedy
    logprobs: list[float]


class Stored(BaseModel):
    """The contents of a JSON file in the cache or among the baselines."""

    @classmethod
    def load(cls: type[S], path: Path) -> S:
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        except (OSError, UnicodeError) as error:
            cause = str(error)
        raise HarnessError(f"{path} cannot be read: {cause}. Restore it from git, or delete it.")

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json() + "\n")


class Reference(Stored):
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
    # Only from transformers.
    adapters: dict[str, dict[int, float]] = {}  # by LoRA adapter: `logprobs`, with it merged into the weights
    images: list[ImageAnswer] = []  # to `images.questions`
    image_noise: float = 0.0
