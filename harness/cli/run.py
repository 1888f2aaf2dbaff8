"""`npu-matrix run`: pytest with the packaged suites, whatever the folder's own pytest settings."""

import argparse
import glob
import os
import shlex
from pathlib import Path

from harness.folders import own_folders
from harness.planning.options import OPTIONS, declare

# The options of pytest that most runs need. `--help` lists them first.
_FROM_PYTEST = {
    "-m": ("MARKERS", "multicard, singlecard, or 'case(ep=True, cards=4)'"),
    "-k": ("WORDS", "deepseek_ep and the like, or part of an ID or a check"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Every word is pytest's."""


def run(arguments: argparse.Namespace) -> int:
    words = arguments.pytest_args
    if "-h" in words or "--help" in words:
        print(_help(), end="")
        return 0
    return run_pytest(["--help" if word == "--help-all" else word for word in words])


def _help() -> str:
    parser = argparse.ArgumentParser(
        prog="npu-matrix run",
        usage="%(prog)s [OPTION ...] [NODE_ID ...]",
        epilog="pytest's own options work too, such as -x and --lf. --help-all lists them.",
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=25),
        add_help=False,
    )
    for name, (metavar, text) in _FROM_PYTEST.items():
        parser.add_argument(name, metavar=metavar, help=text)
    declare(parser.add_argument, *OPTIONS)
    return parser.format_help()


def run_pytest(words: list[str], *plugins: object) -> int:
    """Run the packaged suites and the project's own, and return pytest's exit code."""
    import pytest  # these two are slow, and `--help` needs neither

    from harness import selection

    folders = own_folders()
    own = selection.own_suites()
    if own and not folders.suites.resolve().is_relative_to(Path.cwd()):
        own = [folders.suites]  # pytest gives no name to a lone file outside its root
    suites = shlex.join(glob.escape(str(path)) for path in (selection.PACKAGED, *own))
    # No conftest.py above this folder is loaded: it would be for the repository's other tests.
    conftests = selection.PACKAGED
    if folders.suites.is_dir():
        conftests = folders.suites if folders.declared else Path()
    return pytest.main(
        [
            *("-p", "harness.plugin", "-c", os.devnull, "--rootdir=.", f"--confcutdir={conftests}"),
            *("-o", f"testpaths={suites}", "-o", "matrix_command=npu-matrix run"),
            # A suite may have the name of a packaged one, and may import the modules beside it.
            *("--import-mode=importlib", "-o", f"pythonpath={shlex.quote(str(folders.suites.absolute()))}"),
            *(_with_folder(word, [folders.suites, selection.PACKAGED]) for word in words),
        ],
        plugins,
    )


def _with_folder(word: str, folders: list[Path]) -> str:
    """Return a node ID with the folder that pytest leaves out of it. Any other word stays as it is."""
    file, _, test = word.partition("::")
    if word.startswith("-") or not file.endswith(".py") or os.path.lexists(file):
        return word
    name = test.partition("[")[0].rpartition("::")[2]
    for folder in folders:
        if (folder / file).is_file() and name.encode() in (folder / file).read_bytes():
            return f"{folder}/{word}"
    return word
