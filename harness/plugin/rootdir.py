"""Lets a plain `pytest` find the project, by starting it again with other arguments.

In a repository with `[tool.npu-matrix]`, a command that asks for cases becomes `npu-matrix run`. Any other
is left to the repository's own tests.

In a checkout of ours, the trouble is `pytest --matrix /elsewhere/a.yaml`. pytest chooses its root before it
has read any conftest.py, and takes the value of an option that it does not yet know for a test path.

This is the one module that loads into every pytest in the environment, and another project may have a
`harness` package of its own. So it is installed as the top-level module `npu_matrix_rootdir`, and imports
nothing of ours (not even `internals`) until it knows that the command is for us.
"""

import argparse
import re
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from pathlib import Path

import pytest

PATH_OPTIONS = ("--matrix", "--engine-python", "--against", "--release", "--baselines", "--results")
_NAMES_THE_PLUGIN = re.compile(rb"""["']harness\.plugin["']""")
_HAS_OUR_TABLE = re.compile(rb"""\[\s*tool\s*\.\s*["']?npu[-_]matrix""")
_OUR_OPTION = re.compile(r"--(backend|case|emulate|engine-python|matrix|tier)(=|$)")
_OUR_MARKER = re.compile(r"\b(multicard\b|singlecard\b|case\()")
_OUR_KEYWORD = re.compile(r"(?<!\w)(?!test_)\w+_(ep|tp|dp|pp|pd|sleep|nz|ge|acl|eager)\b", re.IGNORECASE)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    given = early_config.invocation_params
    option = early_config.known_args_namespace
    if "harness.plugin" in option.plugins:
        return
    plugins = list(given.plugins or ())
    joined = _join_values(given.args)
    if _found_above(given.dir, "pyproject.toml", _HAS_OUR_TABLE) and _asks_for_cases(joined, option):
        restart = _Restart(lambda: _run_cases(joined))
    elif len(joined) < len(given.args) and _found_above(given.dir, "conftest.py", _NAMES_THE_PLUGIN):
        restart = _Restart(lambda: pytest.main(joined, plugins))
    else:
        return
    early_config.pluginmanager.register(restart)
    option.noconftest = True
    args.clear()


def _asks_for_cases(args: Sequence[str], option: argparse.Namespace) -> bool:
    if any(map(_OUR_OPTION.match, args)):
        return True
    for argument in option.file_or_dir:
        file = Path(argument.partition("::")[0])
        if "suites" in file.parts or ("::" in argument and not file.is_file()):
            return True  # one of the project's checks, or a packaged one as we print it
    if option.file_or_dir:
        return False
    return bool(_OUR_MARKER.search(option.markexpr) or _OUR_KEYWORD.search(option.keyword))


def _run_cases(args: list[str]) -> int:
    [script] = entry_points(group="console_scripts", name="npu-matrix")
    return int(script.load()(["run", *args]))


def _join_values(args: Sequence[str]) -> list[str]:
    joined: list[str] = []
    for arg in args:
        if joined and joined[-1] in PATH_OPTIONS and not arg.startswith("-"):
            joined[-1] += f"={arg}"
        else:
            joined.append(arg)
    return joined


def _found_above(folder: Path, name: str, pattern: re.Pattern[bytes]) -> bool:
    files = (parent / name for parent in (folder, *folder.parents))
    return any(file.is_file() and pattern.search(file.read_bytes()) for file in files)


class _Restart:
    def __init__(self, run: Callable[[], int]) -> None:
        self._run = run

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        config._ensure_unconfigure()  # gives back the captured standard streams
        return self._run()
