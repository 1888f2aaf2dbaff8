"""The stock `lm_eval` command for a task, against a running server."""

import json
import sys
from importlib.resources import files
from pathlib import Path

from harness.files import SHIPPED
from harness.matrix.tasks import Task
from harness.services.server import Server

DEADLINE_SECONDS = 3600


def stock_command(task: Task, server: Server, folder: Path, *, tokenize: bool = False) -> list[str]:
    """Multiple choice needs ``tokenize``, and for that a server with `enable-tokenizer-info-endpoint`."""
    chat = task.apply_chat_template
    model_args = {
        "model": server.name,
        "base_url": f"{server.url}/v1/{'chat/' * chat}completions",
        "num_concurrent": task.concurrency,
        "add_bos_token": task.add_bos_token is not False and not chat,
        "timeout": DEADLINE_SECONDS,
        "tokenizer_backend": "remote" if tokenize else "none",
    }
    options = {
        "model": "local-chat-completions" if chat else "local-completions",
        "model_args": ",".join(f"{name}={value}" for name, value in model_args.items()),
        "tasks": task.name,
        "include_path": _task_folder(task, folder),
        "num_fewshot": task.num_fewshot,
        "limit": task.limit,
        "gen_kwargs": json.dumps(task.gen_kwargs) if task.gen_kwargs else None,
        "output_path": folder,
    }
    given = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return [
        sys.executable,
        "-m",
        "lm_eval",
        "run",
        *given,
        *["--apply_chat_template"] * chat,
    ]


def _task_folder(task: Task, folder: Path) -> Path | str:
    """The stock command reads other data only through a task file, which includes lm-eval's own."""
    if task.dataset_path is None:
        return task.include_path or SHIPPED / "fixtures" / "tasks"
    original = str(files("lm_eval") / "tasks" / task.name / f"{task.name}.yaml")
    config = {"include": original, "task": task.name, "dataset_path": task.dataset_path, "dataset_name": None}
    (folder / "task.yaml").write_text(json.dumps(config))
    return folder
