"""`npu-matrix setup-emulator`."""

import argparse
import json
import sys

from harness.backends.base import Options
from harness.backends.emulated.backend import EmulatedBackend
from harness.backends.emulated.install import Emulator
from harness.errors import HarnessError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--release", metavar="VERSION|DIR", help="a release of vllm-ascend, or a checkout to use in place"
    )
    parser.add_argument("--json", action="store_true", help="print the interpreter and its versions as JSON")


def run(arguments: argparse.Namespace) -> int:
    try:
        Emulator(arguments.release).install(lambda line: print(line, file=sys.stderr))
        backend = EmulatedBackend(Options(release=arguments.release, planning_only=True, emulate=True))
    except OSError as error:
        raise HarnessError(f"{error}. NPU_MATRIX_CACHE names another folder to install in.") from None
    versions = backend.describe()
    if arguments.json:
        print(json.dumps({"python": str(backend.engine_python), "versions": versions}))
    else:
        stack = f"vllm-ascend {versions['vllm-ascend']}, vLLM {versions['vllm']}, torch {versions['torch']}"
        print(f"The emulator is ready: {stack}, at {backend.engine_python}")
    return 0
