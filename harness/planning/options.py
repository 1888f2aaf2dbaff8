"""The options that pytest and the command line share, declared once."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.folders import own_folders
from harness.matrix.case import BACKENDS, TIERS
from harness.matrix.settings import SOCS
from harness.platforms.platform import Options


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)


def _path(text: str) -> Path:
    # Not resolved: a virtual environment's python is a link that must not be followed.
    return Path(text).expanduser().absolute()


def _build(text: str) -> str:
    """Return a path that still holds in another folder, or else the word: a release, or a program on PATH."""
    if not text.strip():  # as from a variable that is not set
        raise argparse.ArgumentTypeError("expected an interpreter, not an empty word")
    return str(_path(text)) if "/" in text or Path(text).exists() else text


def _percent(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = 0
    if not 0.5 <= percent <= 1000:  # 0.05 was probably meant as 5%
        raise argparse.ArgumentTypeError(f"expected a percentage from 0.5 to 1000, such as 5, not '{text}'")
    return percent


def _url(text: str) -> str:
    match = re.fullmatch(r"(?:http://)?([\w.-]+(?::\d{1,5})?)(?:/v1)?/?", text.strip(), re.IGNORECASE)
    if not match or int(match[1].partition(":")[2] or 0) > 65535:
        raise argparse.ArgumentTypeError("expected plain HTTP with no login, such as http://127.0.0.1:8000")
    return f"http://{match[1]}"


OPTIONS: dict[str, dict[str, Any]] = {
    "--tier": {"type": str.lower, "choices": TIERS, "default": "pr", "help": "how densely to cover"},
    "--case": {"action": "append", "metavar": "ID", "help": "any valid point of a matrix; repeatable"},
    "--matrix": {
        "action": "append",
        "type": _path,
        "metavar": "PATH",
        "help": "files or folders in place of matrices/; repeatable",
    },
    "--backend": {"type": str.lower, "choices": BACKENDS, "help": "default: ascend where present"},
    "--emulate": {"action": "store_true", "help": "run the Ascend backend on the emulated device"},
    "--engine-python": {"type": _path, "metavar": "PATH", "help": "the interpreter that has vLLM"},
    "--release": {"metavar": "VERSION|DIR", "help": "the vllm-ascend release or checkout, if not detected"},
    "--soc": {"type": str.lower, "choices": SOCS, "help": "the chip, if not detected"},
    "--cold": {"action": "store_true", "help": "start each server anew, not as a fork of a warm one"},
    "--cards": {"type": _count, "metavar": "N", "help": "use at most N cards"},
    "--against": {
        "type": _build,
        "metavar": "PYTHON",
        "help": "compare with the build behind this interpreter; with --emulate, a checkout or release",
    },
    "--slowdown": {"type": _percent, "metavar": "PERCENT", "help": "that speed gates must see (default: 5)"},
    "--speed-seconds": {
        "type": _count,
        "metavar": "N",
        "help": "the most that --against times each case for (default: 240)",
    },
    "--url": {"type": _url, "help": "with one --case: check the server that is already up here"},
    "--may-control": {
        "action": "store_true",
        "help": "with --url: also let checks pause it and put it to sleep",
    },
    "--record": {"action": "store_true", "help": "score every item with no gate, to make baselines"},
    "--baselines": {
        "type": lambda text: _path(text or str(own_folders().baselines)),
        "default": "",
        "metavar": "DIR",
        "help": "baselines over the packaged ones (default: fixtures/baselines)",
    },
    "--results": {
        "type": _path,
        "metavar": "DIR",
        "help": "the run's folder (default: a new one in ./results)",
    },
}

ENGINE_OPTIONS = ("--backend", "--emulate", "--engine-python", "--release", "--soc")
SPEED_OPTIONS = ("--against", "--slowdown", "--speed-seconds")


def declare(add_argument: Callable[..., object], *names: str) -> None:
    """Add the named options with argparse's ``add_argument`` or pytest's ``addoption``."""
    for name in names:
        add_argument(name, **OPTIONS[name])


def to_argv(arguments: argparse.Namespace, *options: str) -> list[str]:
    """Return the options that have a value, as arguments for another command."""
    words = []
    for option in options:
        value = getattr(arguments, option.removeprefix("--").replace("-", "_"))
        for item in filter(None, value if isinstance(value, list) else [value]):
            words.append(option if item is True else f"{option}={item}")
    return words


def engine_options(given: argparse.Namespace, *, planning_only: bool = False) -> Options:
    cold = getattr(given, "cold", False)
    return Options(
        given.backend, given.engine_python, given.release, given.soc, cold, planning_only, given.emulate
    )
