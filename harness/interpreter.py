"""Run code in an engine's interpreter. This process never imports the engine."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

from harness.errors import HarnessError


def run_code(python: Path, code: str, *arguments: str, seconds: float) -> Any:
    """Run code in that interpreter, and return the value that it leaves in `answer`."""
    program = f"import json, sys\n{code}\nprint('\\nanswer:', json.dumps(answer))"
    try:
        # From the root, so that a checkout in the working directory is not taken for the package.
        done = subprocess.run(
            [python, "-c", program, *arguments],
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
    except OSError as error:
        raise HarnessError(f"{python} cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise HarnessError(f"{python} gave no answer in {seconds:.0f} s") from None
    if answer := re.search(r"^answer: (.*)", done.stdout, re.MULTILINE):
        return json.loads(answer[1])
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", done.stderr, re.MULTILINE)
    raise HarnessError("; ".join(errors) or f"{python} exited with {done.returncode}: {done.stderr[-300:]}")
