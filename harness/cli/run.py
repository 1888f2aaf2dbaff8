"""`npu-matrix run`: pytest with the packaged suites, whatever the folder's own pytest settings."""

import argparse
import glob
import os
import re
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
    """Return a node ID with the path that pytest leaves out of it. Any other word stays as it is."""
    from harness.selection import files_in

    file, separator, test = word.partition("::")
    if word.startswith("::"):  # pytest names no file if it was given only that one
        candidates = [path for folder in folders for path in files_in(folder)]
    elif file.endswith(".py") and not word.startswith("-") and not os.path.lexists(file):
        # Where the harness is installed under the working folder, as in CI, pytest prints the whole path.
        file = file.rpartition("/harness/shipped/suites/")[2]
        candidates = [folder / file for folder in folders]
    else:
        return word
    name = re.escape(test.partition("[")[0].rpartition("::")[2])
    defines_it = re.compile(rf"\b(def|class|import) .*\b{name}\b".encode())
    for path in candidates:
        if path.is_file() and defines_it.search(path.read_bytes()):
            return f"{path}{separator}{test}"
    return word
