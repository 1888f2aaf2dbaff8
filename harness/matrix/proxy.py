"""The `proxy:` of a matrix: a Python program that takes requests in front of a prefiller and a decoder."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from harness.documents import BOOLEANS
from harness.errors import suggestion

PLACEHOLDERS = (
    *("host", "port", "spare_port", "checkout"),
    *("prefill_hosts", "prefill_ports", "prefill_urls", "decode_hosts", "decode_ports", "decode_urls"),
)
_PLACEHOLDER = re.compile(r"\{(\w+)\}")

# What the scripts in vllm-ascend's examples/disaggregated_prefill_v1 take.
_USUAL_ARGUMENTS = (
    *("--host", "{host}", "--port", "{port}"),
    *("--prefiller-hosts", "{prefill_hosts}", "--prefiller-ports", "{prefill_ports}"),
    *("--decoder-hosts", "{decode_hosts}", "--decoder-ports", "{decode_ports}"),
)


def _read_command(written: Any) -> Any:
    words = shlex.split(written) if isinstance(written, str) else written
    if not isinstance(words, list) or not all(isinstance(word, str) and "\0" not in word for word in words):
        raise ValueError("expected a Python script with its arguments, as text or as a list of words.")
    if not words or words[0].lower() == "none" or BOOLEANS.get(words[0].lower()) is False:
        return []
    named = _PLACEHOLDER.findall(" ".join(words))
    for name in named:
        if name not in PLACEHOLDERS:
            raise ValueError(f"{{{name}}} is not a placeholder. {suggestion(name, PLACEHOLDERS)}")
    if "port" in named:
        return words
    return [*words, *_USUAL_ARGUMENTS]


ProxyCommand = Annotated[list[str], BeforeValidator(_read_command, json_schema_input_type=str | list[str])]


def beside(file: Path, command: list[str]) -> list[str]:
    """Return the command with its script's path taken as relative to the file that names it."""
    if not command or command[0].startswith(("-", "{")):
        return command
    return [str(file.absolute().parent / Path(command[0]).expanduser()), *command[1:]]


def fill_in(command: Sequence[str], values: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the command without placeholders. A word is repeated for each server that it stands for."""
    filled = []
    for word in command:
        words = [word]
        for name in _PLACEHOLDER.findall(word):
            words = [each.replace(f"{{{name}}}", value) for each in words for value in values[name]]
        filled += words
    return filled
