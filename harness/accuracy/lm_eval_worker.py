"""The process that holds lm-eval for a run: `python -m harness.accuracy.lm_eval_worker LISTENING_FD`.

It loads tasks with lm-eval's own prompts, filters and metrics, and grades one item at a time.
No other process imports this module: lm-eval is large, and a task's code may import torch.
"""

import base64
import hashlib
import io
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
from statistics import fmean
from typing import Any, TypeVar
from unittest.mock import patch

import datasets
import huggingface_hub.constants
import lm_eval
import numpy
from lm_eval import utils
from lm_eval.api.metrics import mean
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._yaml_loader import load_yaml

from harness.accuracy.lm_eval_proxy import (
    AggregateMetric,
    DatasetUnavailable,
    Doc,
    ImageRequest,
    Request,
    Response,
    TaskInfo,
)
from harness.errors import HarnessError, suggestion
from harness.files import SHIPPED
from harness.matrix.tasks import Task

SAMPLE_ITEMS = 200
SAMPLE_CHARACTERS = 300  # from the end of each prompt, where items differ

_BUILT_IN = Path(lm_eval.__file__).with_name("tasks")
_PACKAGED = SHIPPED / "fixtures" / "tasks"

T = TypeVar("T")


class LoadedTask:
    """A task or group with all its requests built. `LmEvalProxy` calls its public methods."""

    def __init__(self, task: Task) -> None:
        _reset_random_state()
        self._repeats = task.repeats
        self._subtasks, group = _load(task)
        self._items: list[tuple[Any, list[Any]]] = []  # an lm-eval task, and its requests for one doc
        sizes = []
        for subtask in self._subtasks:
            _build_requests(subtask, task)
            by_doc = [list(same) for _, same in groupby(subtask.instances, lambda each: each.doc_id)]
            self._items += [(subtask, instances) for instances in by_doc]
            sizes.append(len(by_doc))
        self._docs = [_doc(subtask, instances, task.repeats) for subtask, instances in self._items]
        sampled = any(doc.requests[0].sampled for doc in self._docs)
        if task.repeats > 1 and not sampled:
            raise HarnessError(
                "`repeats` needs sampling, and this task gives the same answer each time. "
                "Remove `repeats`, or set a `temperature` above 0 under `gen_kwargs`."
            )
        self._info = TaskInfo(
            sizes=sizes,
            unweighted=_unweighted_metrics(group),
            sampled=sampled,
            fingerprint=self._fingerprint(sampled),
            sample=self._sample(),
            lm_eval_version=lm_eval.__version__,
        )

    def info(self) -> TaskInfo:
        return self._info

    def doc(self, index: int) -> Doc:
        return self._docs[index]

    def grade(self, index: int, responses: Sequence[Response]) -> dict[str, float]:
        """Return the item's score, averaged over its repeats, in each metric that is a mean over items."""
        subtask = self._items[index][0]
        values = defaultdict(list)
        for metric, filter_name, value in self._results(index, responses):
            if _is_mean(subtask, metric):
                values[f"{metric},{filter_name}"].append(float(value))
        return {name: fmean(each) for name, each in values.items()}

    def aggregate(self, responses: Mapping[int, Sequence[Response]]) -> dict[str, AggregateMetric]:
        """Return the other metrics, given every item's responses. A group has them for each of its tasks."""
        values = defaultdict(list)
        for index, (subtask, _) in enumerate(self._items):
            for metric, filter_name, value in self._results(index, responses[index]):
                if not _is_mean(subtask, metric):
                    values[subtask, metric, filter_name].append(value)
        metrics = {}
        for (subtask, metric, filter_name), each in values.items():
            name = f"{metric},{filter_name}"
            if len(self._subtasks) > 1:
                name = f"{subtask.task_name}/{name}"
            score = subtask.aggregation().get(metric, mean)(each)
            if isinstance(score, Real):
                metrics[name] = AggregateMetric(float(score), _higher_is_better(subtask, metric))
        return metrics

    def _results(self, index: int, responses: Sequence[Response]) -> Iterator[tuple[str, str, Any]]:
        """Yield each metric, filter and value, for each repeat."""
        subtask, instances = self._items[index]
        remaining = iter(responses)
        for _ in range(self._repeats):
            for instance in instances:
                instance.resps = [next(remaining) for _ in range(instance.repeats)]
            for pipeline in subtask._filters:
                pipeline.apply(instances)
                filtered = [instance.filtered_resps[pipeline.name] for instance in instances]
                for metric, value in subtask.process_results(instances[0].doc, filtered).items():
                    yield metric, pipeline.name, value

    def _fingerprint(self, sampled: bool) -> str:
        grading = []
        for subtask in self._subtasks:
            grading.append((subtask.VERSION, subtask.config.filter_list, subtask.config.metric_list))
        values: list[object] = [grading]
        for doc in self._docs:
            # The bytes of an image depend on the version of its encoder.
            asked = [
                {name: value for name, value in vars(one).items() if name != "images"} for one in doc.requests
            ]
            values.append((asked, doc.target))
        if sampled:
            values.append("a seed for each request")  # scores from one shared seed do not pair with these
        digest = hashlib.sha256()
        for value in values:
            digest.update(json.dumps(value, sort_keys=True, default=_name_of).encode())
        return digest.hexdigest()[:16]

    def _sample(self) -> str:
        step = max(1, len(self._docs) // SAMPLE_ITEMS)
        texts = [f"{doc.requests[0].text} {doc.target}" for doc in self._docs[::step]]
        return "\n".join(text[-SAMPLE_CHARACTERS:] for text in texts)


def _name_of(code: object) -> str:
    return getattr(code, "__name__", type(code).__name__)


def _higher_is_better(subtask: Any, metric: str) -> bool:
    return subtask.higher_is_better().get(metric) is not False


def _is_mean(subtask: Any, metric: str) -> bool:
    return subtask.aggregation().get(metric, mean) is mean and _higher_is_better(subtask, metric)


def _unweighted_metrics(group: Any) -> set[str]:
    """Return the metrics with `weight_by_size: false`. A name without a filter stands for every filter."""
    names = set()
    for config in getattr(group, "aggregate_metric_list", None) or []:
        if config.weight_by_size:
            continue
        if config.filter_list is None:
            names.add(config.metric)
        else:
            names.update(f"{config.metric},{filter_name}" for filter_name in config.filter_list)
    return names


def _reset_random_state() -> None:
    """Start as the `lm_eval` command does, so that a task has the same prompts whatever was loaded before."""
    random.seed(DEFAULT_RANDOM_SEED)
    numpy.random.seed(DEFAULT_OTHER_SEED)
    # A task's module may keep its own generator, as GPQA's does. lm-eval marks the modules that it caches.
    for name, module in list(sys.modules.items()):
        if "__mtime__" in getattr(module, "__dict__", {}):
            del sys.modules[name]


@cache
def _manager(*folders: Path) -> Any:
    """Return an index of the tasks in these folders. A later folder's task hides an earlier one's."""
    return TaskManager(include_path=list(folders), include_defaults=False)


def _load(task: Task) -> tuple[list[Any], Any]:
    """Return lm-eval's tasks of this name, and their group if they have one."""
    own = [Path(task.include_path)] if task.include_path else []
    # Indexing all of lm-eval's tasks takes seconds, and most are in a folder that their name begins with.
    likely = sorted(folder for folder in _BUILT_IN.iterdir() if task.name.startswith(folder.name))
    manager = _manager(*likely, _PACKAGED, *own)
    if not _defines(manager, task.name):
        for folder in own:
            for file in folder.rglob("*.yaml"):
                load_yaml(file, resolve_func=False)  # the index skips a broken file in silence
        manager = _manager(_BUILT_IN, _PACKAGED, *own)
    if task.name not in manager.task_index:
        raise HarnessError(f"lm-eval has no such task or group. {suggestion(task.name, manager.all_tasks)}")
    entry = manager.task_index[task.name]
    built = TaskFactory().build(entry, overrides=_data_overrides(task), registry=manager.task_index)
    loaded = manager.load(built)
    return list(loaded["tasks"].values()), loaded["groups"].get(task.name)


def _defines(manager: Any, member: object) -> bool:
    """Return whether the index has this task, or all the tasks of this group."""
    if member in manager.all_groups:
        return all(_defines(manager, each) for each in manager.task_index[member].cfg["task"])
    return member in manager.all_subtasks


def _data_overrides(task: Task) -> dict[str, Any]:
    if task.dataset_path is None:
        return {}
    overrides: dict[str, Any] = {"dataset_path": task.dataset_path}
    # A copy of a hub repository names its subsets in README.md. A folder of bare files has none.
    folder = Path(task.dataset_path)
    if folder.is_dir() and not (folder / "README.md").exists():
        overrides["dataset_name"] = None
    return overrides


def _load_dataset_cache_first(load_dataset: Callable[..., T], path: str, *args: Any, **options: Any) -> T:
    """Return the cached dataset, or else download it. `datasets` would wait for the hub on each subset."""
    random_state = random.getstate()  # a download must not change what the task draws afterwards
    try:
        with (
            suppress(Exception),  # the second attempt says what is wrong
            patch.object(datasets.config, "HF_HUB_OFFLINE", True),
            patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
        ):
            return load_dataset(path, *args, **options)
        return load_dataset(path, *args, **options)
    except Exception as error:  # the hub's clients raise many kinds
        traceback.print_exc()
        message = f"cannot load the dataset {path}. {type(error).__name__}: {error}"
        if not Path(path).exists():
            message += (
                "\nIf Hugging Face is out of reach, set HF_ENDPOINT to a mirror (in China, "
                "HF_ENDPOINT=https://hf-mirror.com), or set the task's `dataset_path` to a local copy."
            )
        raise DatasetUnavailable(message) from None
    finally:
        random.setstate(random_state)


def _build_requests(subtask: Any, task: Task) -> None:
    if getattr(subtask, "MULTIMODAL", False):
        if subtask.config.doc_to_audio or subtask.get_config("output_type") != "generate_until":
            raise HarnessError(
                f"{subtask.task_name} has audio, or scores choices about images. Neither works."
            )
        if not task.apply_chat_template:
            raise HarnessError("images can only be sent in a chat. Set apply_chat_template: true.")
    if getattr(subtask, "UNSAFE_CODE", False) and not task.confirm_run_unsafe_code:
        raise HarnessError("it runs code that the model writes. Allow it with confirm_run_unsafe_code: true.")
    if task.gen_kwargs and subtask.get_config("output_type") == "generate_until":
        subtask.set_config("generation_kwargs", task.gen_kwargs, update=True)
    # lm-eval gives no examples to a task that asks for none.
    if task.num_fewshot is not None and subtask.get_config("num_fewshot") != 0:
        subtask.set_config("num_fewshot", task.num_fewshot)
    subtask.set_fewshot_seed(DEFAULT_OTHER_SEED)
    subtask.build_all_requests(
        limit=task.limit,
        system_instruction=task.system_instruction,
        apply_chat_template=task.apply_chat_template,
        fewshot_as_multiturn=task.fewshot_as_multiturn,
        chat_template=partial(_chat, task) if task.apply_chat_template else None,
    )


def _chat(task: Task, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> dict[str, Any]:
    """Return the body of a chat request in place of a rendered template: the server renders it."""
    return {
        "messages": messages,
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": not add_generation_prompt,
        "chat_template_kwargs": task.chat_template_kwargs,
    }


def _doc(subtask: Any, instances: list[Any], repeats: int) -> Doc:
    requests = []
    for instance in instances:
        prompt, *rest = instance.args
        if getattr(subtask, "MULTIMODAL", False):
            images = _data_urls(rest[1]["visual"])
            request: Request = ImageRequest("generate_until", prompt, gen_kwargs=rest[0], images=images)
        elif instance.request_type == "generate_until":
            request = Request("generate_until", prompt, gen_kwargs=rest[0])
        else:
            request = Request(instance.request_type, prompt, *rest)
        requests += [request] * instance.repeats
    first = instances[0]
    target = str(subtask.doc_to_target(first.doc))
    return Doc(f"{subtask.task_name}#{first.doc_id}", tuple(requests) * repeats, target)


def _data_urls(images: Any) -> tuple[str, ...]:
    urls = []
    for image in images if isinstance(images, list) else [images]:
        file = io.BytesIO()
        image.convert("RGBA" if image.has_transparency_data else "RGB").save(file, "PNG")  # it has no CMYK
        urls.append(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
    return tuple(urls)


_METHODS: dict[str, Callable[..., object]] = {
    "info": LoadedTask.info,
    "doc": LoadedTask.doc,
    "grade": LoadedTask.grade,
    "aggregate": LoadedTask.aggregate,
}


def _serve(listener: socket.socket) -> None:
    """Answer one call at a time, because lm-eval's tasks keep state."""
    while True:
        with Connection(listener.accept()[0].detach()) as caller, suppress(EOFError, ConnectionError):
            task, method, arguments = caller.recv()
            loaded = _loaded_task(task)
            if isinstance(loaded, HarnessError):
                caller.send(loaded)
            else:
                caller.send(_result_or_error(_METHODS[method], loaded, *arguments))


@cache
def _loaded_task(task: str) -> LoadedTask | HarnessError:
    """Return the task or its error. Both are cached, so that a download is not tried again for each case."""
    return _result_or_error(LoadedTask, Task.model_validate_json(task))


def _result_or_error(call: Callable[..., T], *arguments: object) -> T | HarnessError:
    try:
        return call(*arguments)
    except HarnessError as error:
        return error
    except ConnectionError as error:  # some tasks download their data by themselves
        traceback.print_exc()
        return DatasetUnavailable(f"cannot load its data. {type(error).__name__}: {error}")
    except Exception as error:  # a task is code, and may raise anything
        traceback.print_exc()
        return HarnessError(f"{type(error).__name__}: {error}")


def _exit_with_parent(listener: socket.socket) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the run closes the pipe, or is killed
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
    os._exit(0)


def main() -> None:
    # lm-eval would compile a template anew for each field of each example: most of a task's load time.
    utils.env.from_string = cache(utils.env.from_string)
    datasets.load_dataset = partial(_load_dataset_cache_first, datasets.load_dataset)
    # A cached `map` draws no random numbers, so a warm cache would give other prompts than a cold one.
    datasets.disable_caching()
    listener = socket.socket(fileno=int(sys.argv[1]))
    threading.Thread(target=_exit_with_parent, args=(listener,), daemon=True).start()
    _serve(listener)


if __name__ == "__main__":
    main()
