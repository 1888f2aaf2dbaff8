"""`npu-matrix run`: pytest with the packaged suites, whatever the folder's own pytest settings."""

import argparse
import glob
import os
import shlex

import pytest

from harness.selection import OWN, PACKAGED, own_suites


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Every word is pytest's."""


def run(arguments: argparse.Namespace) -> int:
    return run_pytest(arguments.pytest_args)


def run_pytest(words: list[str], *plugins: object) -> int:
    """Run the packaged suites and those in ./suites, and return pytest's exit code."""
    suites = shlex.join(glob.escape(str(path)) for path in (PACKAGED, *own_suites()))
    return pytest.main(
        [
            *("-p", "harness.plugin", "-c", os.devnull, "--rootdir=.", "--confcutdir=."),
            *("-o", f"testpaths={suites}", "-o", "matrix_command=npu-matrix run"),
            # A suite may have the name of a packaged one, and may import the modules beside it.
            *("--import-mode=importlib", "-o", f"pythonpath={shlex.quote(str(OWN.absolute()))}"),
            *words,
        ],
        plugins,
    )
