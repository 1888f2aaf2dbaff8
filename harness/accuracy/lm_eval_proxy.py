"""Starts the one process in which a run loads lm-eval, talks to it, and defines the values that pass."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, Literal, cast

from harness.errors import HarnessError
from harness.matrix.tasks import Task
from harness.secrets import scrub

LOG_NAME = "lm-eval.log"
DEADLINE_SECONDS = 1800  # loading a task may download its data

_SOCKET_LINK = ".lm-eval"

# Text, or for a chat the part of a request that holds `messages` and the template's options.
Prompt = str | dict[str, Any]

# By kind of request: a text; a logprob and whether greedy decoding gives the same; a logprob.
Response = str | tuple[float, bool] | float


class DatasetUnavailable(HarnessError):
    """A task's data is not cached and cannot be fetched. Checks that need no task can still run."""


@dataclass(frozen=True)
class Request:
    """One of lm-eval's requests to a model."""

    kind: Literal["generate_until", "loglikelihood", "loglikelihood_rolling"]
    prompt: Prompt
    continuation: str = ""
    gen_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        if isinstance(self.prompt, str):
            return self.prompt
        return "\n".join(str(message["content"]) for message in self.prompt["messages"])

    @property
    def sampled(self) -> bool:
        return float(self.gen_kwargs.get("temperature") or 0) > 0


@dataclass(frozen=True)
class ImageRequest(Request):
    """A chat whose last message begins with images, as lm-eval's API models send it."""

    images: tuple[str, ...] = ()  # data URLs

    def with_images(self, chat: dict[str, Any]) -> dict[str, Any]:
        *earlier, last = chat["messages"]
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in self.images]
        content = [*parts, {"type": "text", "text": last["content"]}]
        return chat | {"messages": [*earlier, last | {"content": content}]}


@dataclass(frozen=True)
class Doc:
    """One item of a task. It has a request for each choice, and for each repeat."""

    name: str  # lm-eval's task and doc_id
    requests: tuple[Request, ...]
    target: str


@dataclass(frozen=True)
class TaskInfo:
    """A task or group, as one numbered list of items."""

    sizes: list[int]  # the number of items in each of a group's tasks
    unweighted: set[str]  # the metrics for which the group takes the mean of its tasks, not of its items
    sampled: bool
    fingerprint: str  # of every prompt and target, and of how answers are graded
    sample: str  # text from across the items, to try a tokenizer on
    lm_eval_version: str

    @property
    def items(self) -> int:
        return sum(self.sizes)

    def task_sizes(self, metric: str) -> list[int] | None:
        """Return the sizes if the metric, such as `acc,none`, counts each task equally."""
        if metric in self.unweighted or metric.partition(",")[0] in self.unweighted:
            return self.sizes
        return None


@dataclass(frozen=True)
class AggregateMetric:
    """A metric that exists only over all items, such as F1 or perplexity."""

    score: float
    higher_is_better: bool


@contextmanager
def running_lm_eval(folder: Path) -> Iterator[None]:
    """Run the process. Inside this block, `LmEvalProxy(folder, task)` works in any process."""
    # Only this user may enter the folder. It is not under TMPDIR, which may be too long for a socket.
    address = Path(tempfile.mkdtemp(prefix="npu-matrix-lm-eval-", dir="/tmp")) / "socket"
    folder.mkdir(parents=True, exist_ok=True)
    link = folder / _SOCKET_LINK
    link.unlink(missing_ok=True)
    link.symlink_to(address)
    with socket.socket(socket.AF_UNIX) as listener, (folder / LOG_NAME).open("wb") as log:
        listener.bind(str(address))
        listener.listen(socket.SOMAXCONN)
        process = subprocess.Popen(
            [sys.executable, "-m", "harness.accuracy.lm_eval_worker", str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            env=os.environ | {"TQDM_DISABLE": "1"},
            start_new_session=True,  # so that Ctrl-C is the run's to handle
        )
    with process:
        try:
            yield
        finally:
            process.kill()
            link.unlink(missing_ok=True)
            shutil.rmtree(address.parent, ignore_errors=True)


class LmEvalProxy:
    """Calls one task's `LoadedTask` in lm-eval's process. The first call loads it. Safe in threads."""

    def __init__(self, folder: Path, task: Task) -> None:
        self._folder = folder
        self._name = task.name
        self._task = task.model_dump_json()

    def info(self) -> TaskInfo:
        return cast(TaskInfo, self._call("info"))

    def doc(self, index: int) -> Doc:
        return cast(Doc, self._call("doc", index))

    def grade(self, index: int, responses: Sequence[Response]) -> dict[str, float]:
        return cast(dict[str, float], self._call("grade", index, responses))

    def aggregate(self, responses: Mapping[int, Sequence[Response]]) -> dict[str, AggregateMetric]:
        return cast(dict[str, AggregateMetric], self._call("aggregate", responses))

    def _call(self, method: str, *arguments: object) -> Any:
        reply: Any = HarnessError(f"lm-eval gave no answer in {DEADLINE_SECONDS} s.")
        try:
            with Client(str((self._folder / _SOCKET_LINK).readlink())) as worker:
                worker.send((self._task, method, arguments))
                if worker.poll(DEADLINE_SECONDS):
                    reply = worker.recv()
        except (EOFError, OSError):
            reply = HarnessError("lm-eval's process has ended.")
        if isinstance(reply, HarnessError):
            cause = scrub(str(reply), os.environ)
            raise type(reply)(f"task {self._name}: {cause}\nlm-eval's log: {self._folder / LOG_NAME}")
        return reply
