"""The settings that one package of the engine reads."""

import ast
import hashlib
import json
import os
import re
from pathlib import Path

from harness.cache import cached_text
from harness.errors import HarnessError
from harness.lint.settings.config_keys import ROOT, Keys, config_keys

# Paths as a matrix writes them: ("env", "VLLM_PORT"), ("serve", "seed"), ("additional_config", "refresh").
Known = frozenset[Keys]

_VARIABLE = re.compile(rb"""VLLM_\w+(?=["'])""")
_DECLARED = re.compile(rb"""^ +["']([A-Z][A-Z0-9_]+)["']:""", re.MULTILINE)
_PARSERS = ("engine", "entrypoints", "platforms", "platform.py")  # where `vllm serve` gets its options
_OPTION = re.compile(rb"""["']--([a-z][\w-]*)["']""")


def known_settings(package: Path) -> Known:
    """Return what `scan` finds, cached until a file of the package, or of this scanner, changes."""
    files = [*_python_files(package), *_python_files(Path(__file__).parent)]
    digest = hashlib.sha256()
    for file in files:
        status = os.stat(file)  # noqa: PTH116
        digest.update(repr((file, status.st_size, status.st_mtime_ns)).encode())
    text = cached_text(f"settings/{digest.hexdigest()[:24]}.json", lambda: json.dumps(sorted(scan(package))))
    try:
        return frozenset(map(tuple, json.loads(text)))
    except ValueError:  # the cache's file is damaged
        return scan(package)


def scan(package: Path) -> Known:
    """Return the settings that the source in a `vllm` or `vllm_ascend` folder reads."""
    try:
        sources = {Path(file): Path(file).read_bytes() for file in _python_files(package)}
        keys = config_keys({file: text for file, text in sources.items() if ROOT.encode() in text})
        parsers = (file for file in sources if file.parts[len(package.parts)] in _PARSERS)
        options = {("serve", name) for file in parsers for name in _options(file, sources[file])}
    except (OSError, SyntaxError) as error:
        raise HarnessError(f"The engine's source in {package} cannot be read: {error}") from None
    return frozenset({("env", name) for name in _variables(package, sources)} | keys | options)


def _python_files(package: Path) -> list[str]:
    # Not pathlib, which takes several times as long over vLLM's thousands of files.
    found = (f"{folder}/{name}" for folder, _, names in os.walk(package) for name in names)
    return sorted(file for file in found if file.endswith(".py"))


def _variables(package: Path, sources: dict[Path, bytes]) -> set[str]:
    table = sources.get(package / "envs.py", b"")
    declared = set(_DECLARED.findall(table))
    named = {name for text in sources.values() for name in _quoted_variables(text)} | declared
    if package.name != "vllm":  # whose table is also read by plugins that are not scanned
        code = b"".join(text for text in sources.values() if text is not table)
        named -= {name for name in declared if name not in code and table.count(name) <= 2}
    return {name.decode() for name in named}


def _quoted_variables(text: bytes) -> list[bytes]:
    return [found[0] for found in _VARIABLE.finditer(text) if text[found.start() - 1] in b"\"'"]


def _options(file: Path, text: bytes) -> set[str]:
    if b"add_argument(" not in text:
        return set()
    names = {name.decode() for name in _OPTION.findall(text)}
    if b"FrontendArgs" in text:  # each of its fields becomes an option
        classes = (node for node in ast.parse(text, file).body if isinstance(node, ast.ClassDef))
        fields = (field for node in classes for field in node.body if isinstance(field, ast.AnnAssign))
        names |= {ast.unparse(field.target) for field in fields}
    return {name.replace("_", "-") for name in names}
