"""Parses the command line and hands over to one subcommand, importing no other."""

import argparse
import importlib
import io
import os
import sys

from harness.errors import HarnessError
from harness.terminal import printable

USAGE_ERROR = 2

# command -> (module, help)
COMMANDS = {
    "init": ("harness.cli.init", "add a first matrix, pools and workflows to this repository"),
    "setup-cpu": ("harness.cli.setup_cpu", "install the pinned CPU engine in the user's cache"),
    "setup-emulator": ("harness.cli.setup_emulator", "install vllm-ascend over an emulated device"),
    "run": ("harness.cli.run", "run pytest with the packaged suites and matrices, from any folder"),
    "serve": ("harness.cli.serve", "start one case's server, and keep it up until Ctrl-C"),
    "plan": ("harness.cli.plan", "show what would run, its card-hours, and why not the rest"),
    "lint": ("harness.cli.lint", "find schema errors and dead settings"),
    "doctor": ("harness.cli.doctor", "show devices, versions and what this stack supports"),
    "baseline": ("harness.cli.baseline", "turn a run's measurements into baselines"),
    "report": ("harness.cli.report", "merge runs into an HTML page and a Markdown summary"),
    "triage": ("harness.cli.triage", "find the cause of a failure in an engine log"),
    "narrow": ("harness.cli.narrow", "find which axis values a failure needs"),
    "shards": ("harness.cli.shards", "split a tier into jobs for the runner pools"),
    "offer": ("harness.cli.offer", "turn what the shards of a CI run recorded into baselines to review"),
    "import": ("harness.cli.importer", "convert vllm-ascend's case files into matrices"),
    "nodes": ("harness.cli.nodes", "run a case that spans several hosts"),
}


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale cannot show every name
    parser = argparse.ArgumentParser(
        prog="npu-matrix", description="Test vLLM on Ascend NPUs from YAML matrices."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    if words == ["--version"]:
        from importlib.metadata import version

        print(version("npu-matrix"))
        return 0
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, (_, text) in COMMANDS.items()
    }
    name = parser.parse_args(words[:1]).command
    command = importlib.import_module(COMMANDS[name][0])
    command.add_arguments(parsers[name])
    try:
        # Words that `run` does not know are pytest's.
        arguments = argparse.Namespace(pytest_args=words[1:]) if name == "run" else parser.parse_args(words)
        return int(command.run(arguments))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `npu-matrix plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (HarnessError, OSError) as error:  # the latter as on a full or read-only disk
        print(printable(f"npu-matrix {name}: {error}"), file=sys.stderr)
        return USAGE_ERROR
