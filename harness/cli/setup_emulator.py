"""`npu-matrix setup-emulator`."""

import argparse
import json
import sys

from harness.engines.detect import open_engine
from harness.engines.emulated.install import Emulator
from harness.errors import HarnessError
from harness.platforms.platform import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--release", metavar="VERSION|DIR", help="a release of vllm-ascend, or a checkout to use in place"
    )
    parser.add_argument("--json", action="store_true", help="print the interpreter and its versions as JSON")


def run(arguments: argparse.Namespace) -> int:
    try:
        Emulator(arguments.release).install(lambda line: print(line, file=sys.stderr))
        engine = open_engine(Options(release=arguments.release, planning_only=True, emulate=True))
    except OSError as error:
        raise HarnessError(f"{error}. NPU_MATRIX_CACHE names another folder to install in.") from None
    versions = engine.describe()
    if arguments.json:
        print(json.dumps({"python": str(engine.python), "versions": versions}))
    else:
        stack = f"vllm-ascend {versions['vllm-ascend']}, vLLM {versions['vllm']}, torch {versions['torch']}"
        print(f"The emulator is ready: {stack}, at {engine.python}")
    return 0
