"""A task with lm-eval's own prompts, filters and metrics, graded one item at a time.

Only the lm_eval's process imports this: lm-eval is large, and a task's code may import torch.
"""

import hashlib
import json
import os
import random
import shutil
import socket
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import lm_eval
import numpy
from lm_eval import utils
from lm_eval.api.metrics import mean
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._yaml_loader import load_yaml

from harness.accuracy.lm_eval_proxy import AggregateMetric, Doc, Request, Response, TaskInfo
from harness.errors import HarnessError, suggestion
from harness.files import SHIPPED
from harness.matrix.tasks import Task

SAMPLE_ITEMS = 200
SAMPLE_CHARACTERS = 300  # from the end of each prompt, where items differ

_BUILT_IN = Path(lm_eval.__file__).with_name("tasks")
_PACKAGED = SHIPPED / "fixtures" / "tasks"

# lm-eval would compile a template anew for each field of each example: most of a task's load time.
utils.env.from_string = cache(utils.env.from_string)


class LoadedTask:
    def __init__(self, task: Task) -> None:
        # As lm-eval's command does, so that both draw the same examples.
        random.seed(DEFAULT_RANDOM_SEED)
        numpy.random.seed(DEFAULT_OTHER_SEED)
        self._parts = _load(task)
        self._items: list[tuple[Any, list[Any]]] = []  # an lm-eval task, and its requests for one document
        for part in self._parts:
            _build_requests(part, task)
            self._items += [(part, list(same)) for _, same in groupby(part.instances, lambda i: i.doc_id)]
        self._docs = [_doc(part, instances) for part, instances in self._items]
        self._info = TaskInfo(len(self._items), self._fingerprint(), self._sample(), lm_eval.__version__)

    def info(self) -> TaskInfo:
        return self._info

    def doc(self, index: int) -> Doc:
        return self._docs[index]

    def grade(self, index: int, responses: Sequence[Response]) -> dict[str, float]:
        """The item's score in each metric that is a mean over items."""
        part = self._items[index][0]
        return {
            f"{metric},{filter_name}": float(value)
            for metric, filter_name, value in self._results(index, responses)
            if _is_mean(part, metric)
        }

    def aggregate(self, responses: Mapping[int, Sequence[Response]]) -> dict[str, AggregateMetric]:
        """The other metrics, given every item's responses. A group has them for each of its tasks."""
        values = defaultdict(list)
        for index, (part, _) in enumerate(self._items):
            for metric, filter_name, value in self._results(index, responses[index]):
                if not _is_mean(part, metric):
                    values[part, metric, filter_name].append(value)
        aggregate = {}
        for (part, metric, filter_name), each in values.items():
            prefix = f"{part.task_name}/" if len(self._parts) > 1 else ""
            if isinstance(score := part.aggregation().get(metric, mean)(each), Real):
                total = AggregateMetric(float(score), _higher_is_better(part, metric))
                aggregate[f"{prefix}{metric},{filter_name}"] = total
        return aggregate

    def _results(self, index: int, responses: Sequence[Response]) -> Iterator[tuple[str, str, Any]]:
        part, instances = self._items[index]
        remaining = iter(responses)
        for instance in instances:
            instance.resps = [next(remaining) for _ in range(instance.repeats)]
        for pipeline in part._filters:
            pipeline.apply(instances)
            filtered = [instance.filtered_resps[pipeline.name] for instance in instances]
            for metric, value in part.process_results(instances[0].doc, filtered).items():
                yield metric, pipeline.name, value

    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        grading = [(part.VERSION, part.config.filter_list, part.config.metric_list) for part in self._parts]
        asked = (([vars(request) for request in each.requests], each.target) for each in self._docs)
        for value in (grading, *asked):
            digest.update(json.dumps(value, sort_keys=True, default=_name_of).encode())
        return digest.hexdigest()[:16]

    def _sample(self) -> str:
        spread = self._docs[:: max(1, len(self._docs) // SAMPLE_ITEMS)]
        return "\n".join(f"{each.requests[0].text} {each.target}"[-SAMPLE_CHARACTERS:] for each in spread)


def _name_of(code: object) -> str:
    return getattr(code, "__name__", type(code).__name__)


def _higher_is_better(part: Any, metric: str) -> bool:
    return part.higher_is_better().get(metric) is not False


def _is_mean(part: Any, metric: str) -> bool:
    return part.aggregation().get(metric, mean) is mean and _higher_is_better(part, metric)


@cache
def _manager(*folders: Path) -> Any:
    """A later folder's task hides an earlier one's."""
    return TaskManager(include_path=list(folders), include_defaults=False)


def _load(task: Task) -> list[Any]:
    own = [Path(task.include_path)] if task.include_path else []
    # Indexing all of lm-eval's tasks takes seconds, and most are in a folder that their name begins with.
    likely = sorted(folder for folder in _BUILT_IN.iterdir() if task.name.startswith(folder.name))
    manager = _manager(*likely, _PACKAGED, *own)
    if not _defines(manager, task.name):
        for file in (file for folder in own for file in folder.rglob("*.yaml")):
            load_yaml(file, resolve_func=False)  # the index passes over a broken file in silence
        manager = _manager(_BUILT_IN, _PACKAGED, *own)
    if task.name not in manager.task_index:
        raise HarnessError(f"lm-eval has no such task or group. {suggestion(task.name, manager.all_tasks)}")
    entry = manager.task_index[task.name]
    try:
        built = TaskFactory().build(entry, overrides=_data_overrides(task), registry=manager.task_index)
    except ConnectionError as error:
        raise HarnessError(f"{error}. Set HF_ENDPOINT to a mirror, or `dataset_path` to a copy.") from None
    return list(manager.load(built)["tasks"].values())


def _defines(manager: Any, member: object) -> bool:
    """A group may name tasks that are in other folders."""
    if member in manager.all_groups:
        return all(_defines(manager, each) for each in manager.task_index[member].cfg["task"])
    return member in manager.all_subtasks


def _data_overrides(task: Task) -> dict[str, Any]:
    if task.dataset_path is None:
        return {}
    # A copy of a hub repository names its subsets in README.md. A folder of bare files has none.
    folder = Path(task.dataset_path)
    bare = folder.is_dir() and not (folder / "README.md").exists()
    return {"dataset_path": task.dataset_path} | ({"dataset_name": None} if bare else {})


def _build_requests(part: Any, task: Task) -> None:
    if getattr(part, "MULTIMODAL", False):
        raise HarnessError(f"{part.task_name} has images or audio; only text is supported.")
    if getattr(part, "UNSAFE_CODE", False) and not task.confirm_run_unsafe_code:
        raise HarnessError("it runs code that the model writes. Allow it with confirm_run_unsafe_code: true.")
    if task.gen_kwargs and part.get_config("output_type") == "generate_until":
        part.set_config("generation_kwargs", task.gen_kwargs, update=True)
    # lm-eval gives no examples to a task that asks for none.
    if task.num_fewshot is not None and part.get_config("num_fewshot") != 0:
        part.set_config("num_fewshot", task.num_fewshot)
    part.set_fewshot_seed(DEFAULT_OTHER_SEED)
    part.build_all_requests(
        limit=task.limit,
        system_instruction=task.system_instruction,
        apply_chat_template=task.apply_chat_template,
        fewshot_as_multiturn=task.fewshot_as_multiturn,
        chat_template=partial(_chat, task) if task.apply_chat_template else None,
    )


def _chat(task: Task, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> dict[str, Any]:
    """Stands in for the chat template, which the server applies."""
    return {
        "messages": messages,
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": not add_generation_prompt,
        "chat_template_kwargs": task.chat_template_kwargs,
    }


def _doc(part: Any, instances: list[Any]) -> Doc:
    requests = []
    for instance in instances:
        kind, (prompt, *rest) = instance.request_type, instance.args
        if kind == "generate_until":
            request = Request(kind, prompt, gen_kwargs=rest[0])
        else:
            request = Request(kind, prompt, *rest)
        requests += [request] * instance.repeats
    first = instances[0]
    return Doc(f"{part.task_name}#{first.doc_id}", tuple(requests), str(part.doc_to_target(first.doc)))


T = TypeVar("T")

_CALLS: dict[str, Callable[..., object]] = {
    "info": LoadedTask.info,
    "doc": LoadedTask.doc,
    "grade": LoadedTask.grade,
    "aggregate": LoadedTask.aggregate,
}


def serve(listener: socket.socket) -> None:
    """One call at a time, because lm-eval's tasks keep state."""
    while True:
        with Connection(listener.accept()[0].detach()) as caller, suppress(EOFError, ConnectionError):
            task, method, arguments = caller.recv()
            loaded = _loaded_task(task)
            caller.send(
                loaded if isinstance(loaded, HarnessError) else _attempt(_CALLS[method], loaded, *arguments)
            )


@cache
def _loaded_task(task: str) -> LoadedTask | HarnessError:
    """A failure is kept too, so that a download is not tried again for each case."""
    return _attempt(LoadedTask, Task.model_validate_json(task))


def _attempt(call: Callable[..., T], *arguments: object) -> T | HarnessError:
    try:
        return call(*arguments)
    except HarnessError as error:
        return error
    except Exception as error:  # a task is code, and may raise anything
        traceback.print_exc()
        return HarnessError(f"{type(error).__name__}: {error}")


def _end_with_parent(listener: socket.socket) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the run closes the pipe, or is killed
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    listening = socket.socket(fileno=int(sys.argv[1]))
    threading.Thread(target=_end_with_parent, args=(listening,), daemon=True).start()
    serve(listening)
