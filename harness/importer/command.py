"""Reads a `vllm serve` command line as vLLM's own parser would (vllm/utils/argparse_utils.py)."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from harness.importer.cases import CannotImport
from harness.matrix.settings import Settings, merge

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpr": "--data-parallel-start-rank",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
}
_OPTION = re.compile(r"--?[A-Za-z]")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


def expand(text: str, env: Mapping[str, str]) -> str:
    """Return the text with the case's own variables filled in, and others left, as upstream does."""
    return _VARIABLE.sub(lambda match: env.get(match[1] or match[2], match[0]), text)


def read_options(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the options as a `serve` block, and a note on each value that a later one overrides."""
    whole: dict[str, Any] = {}
    dotted: dict[str, Any] = {}
    overridden = []
    for flag, values in _flags(words):
        name, value = _read_option(flag, values)
        if "." in flag:
            dotted = merge(dotted, {name: value})
            continue
        if whole.get(name, value) != value:
            overridden.append(name)
        whole[name] = value
    overridden += [name for name in dotted if name in whole]
    notes = [f"--{name} is given twice: the value that vLLM ignores is left out" for name in overridden]
    return whole | dotted, notes


def read_serve(written: dict[str, Any]) -> dict[str, Any]:
    """Return the options as the loader would read them."""
    try:
        return Settings(serve=written).serve
    except ValidationError as invalid:
        raise CannotImport(invalid.errors()[0]["msg"].rstrip(".")) from None


def _flags(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    flags: list[tuple[str, list[str]]] = []
    for word in words:
        if _OPTION.match(word):
            flag, equals, value = word.partition("=")
            name, dot, nested = flag.strip().partition(".")
            if not _SHORT.get(name, name).startswith("--") or nested.endswith("+"):
                raise CannotImport(f"{flag} is a short form that the importer does not know; spell it out")
            flags.append((_SHORT.get(name, name) + dot + nested, [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            raise CannotImport(f"'{word}' in the command belongs to no option")
    return flags


def _read_option(flag: str, values: list[str]) -> tuple[str, Any]:
    read = [read_serve({flag: value}).popitem() for value in values or ["true"]]
    name, first = read[0]
    if values and isinstance(first, bool):
        raise CannotImport(f"in a matrix, '{flag} {values[0]}' would be a switch without its value")
    return name, [value for _, value in read] if read[1:] else first
