"""Lets `pytest --matrix /elsewhere/a.yaml` find the project.

pytest chooses its root before it has read any conftest.py, and takes the value of an option that it
does not yet know for a test path. This is the one module that loads into every pytest in the
environment, and another project may have a `harness` package of its own. So it is installed as the
top-level module `npu_matrix_rootdir`, imports nothing of ours (not even `internals`), and acts only
under a conftest.py that asks for the plugin.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import pytest

PATH_OPTIONS = ("--matrix", "--engine-python", "--release", "--baselines", "--results")
_NAMES_THE_PLUGIN = re.compile(rb"""["']harness\.plugin["']""")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    given = early_config.invocation_params
    joined = _join_values(given.args)
    if (
        len(joined) < len(given.args)
        and _in_project(given.dir)
        and not early_config.known_args_namespace.plugins.count("harness.plugin")
    ):
        early_config.pluginmanager.register(_Restart(joined))
        early_config.known_args_namespace.noconftest = True
        args.clear()


def _join_values(args: Sequence[str]) -> list[str]:
    joined: list[str] = []
    for arg in args:
        if joined and joined[-1] in PATH_OPTIONS and not arg.startswith("-"):
            joined[-1] += f"={arg}"
        else:
            joined.append(arg)
    return joined


def _in_project(folder: Path) -> bool:
    conftests = (parent / "conftest.py" for parent in (folder, *folder.parents))
    return any(path.is_file() and _NAMES_THE_PLUGIN.search(path.read_bytes()) for path in conftests)


class _Restart:
    def __init__(self, args: list[str]) -> None:
        self.args = args

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        config._ensure_unconfigure()  # gives back the captured standard streams
        return pytest.main(self.args, list(config.invocation_params.plugins or ()))
