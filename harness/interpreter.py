"""Run code in an engine's interpreter. This process never imports the engine."""

import json
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import HarnessError

# Imports none of them: that takes seconds, and fails where the driver is broken.
_LIST_PACKAGES = """
from importlib import metadata, util
def version(name):
    return next((found.version for found in metadata.distributions(name=name)), "")
specs = filter(None, map(util.find_spec, sys.argv[1:]))
answer = {spec.name: [spec.origin, version(spec.name)] for spec in specs if spec.origin}
"""


@dataclass(frozen=True)
class Installation:
    """An interpreter, and the folder and version of some packages that it has, by import name."""

    python: Path
    folders: dict[str, Path]
    versions: dict[str, str]


def run_code(
    python: Path, code: str, *arguments: str, seconds: float, env: Mapping[str, str] | None = None
) -> Any:
    """Run code in that interpreter, and return the value that it leaves in `answer`."""
    program = f"import json, sys\nanswer = None\n{code}\nprint('\\nanswer:', json.dumps(answer))"
    command = [str(python), "-c", program, *arguments]
    try:
        # From the root, so that a checkout in the working directory is not taken for the package.
        done = subprocess.run(
            command, cwd="/", env=env, input="", capture_output=True, errors="replace", timeout=seconds
        )
    except OSError as error:
        raise HarnessError(f"{python} cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise HarnessError(f"{python} gave no answer in {seconds:.0f} s") from None
    if answer := re.search(r"^answer: (.*)", done.stdout, re.MULTILINE):
        return json.loads(answer[1])
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", done.stderr, re.MULTILINE)
    raise HarnessError("; ".join(errors) or f"{python} exited with {done.returncode}: {done.stderr[-300:]}")


def read_installation(python: Path, *names: str, env: Mapping[str, str] | None = None) -> Installation:
    """Return which of the named packages the interpreter has. Raise a HarnessError if it cannot run."""
    installation = Installation(python, {}, {})
    for name, (origin, version) in run_code(python, _LIST_PACKAGES, *names, seconds=60, env=env).items():
        installation.folders[name] = Path(origin).parent
        installation.versions[name] = version
    return installation


def find_packages(python: Path, *names: str, env: Mapping[str, str] | None = None) -> dict[str, Path]:
    """Return the folder of each named package that the interpreter has. One that cannot run has none."""
    try:
        return read_installation(python, *names, env=env).folders
    except HarnessError:
        return {}
