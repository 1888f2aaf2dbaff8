"""`npu-matrix setup-cpu`."""

import argparse
import json
import sys

from harness.engines.cpu import install
from harness.errors import HarnessError
from harness.lint.settings.linter import lint_vllm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the interpreter and its versions as JSON")


def run(arguments: argparse.Namespace) -> int:
    try:
        python = install.install(lambda line: print(line, file=sys.stderr))
    except OSError as error:
        raise HarnessError(f"{error}. NPU_MATRIX_CACHE names another folder to install in.") from None
    lint_vllm([], python)  # reads the engine's source once, so that no run has to
    versions = install.versions(python)
    if arguments.json:
        print(json.dumps({"python": str(python), "versions": versions}))
    else:
        print(f"The CPU engine is ready: vLLM {versions['vllm']}, torch {versions['torch']}, at {python}")
    return 0
