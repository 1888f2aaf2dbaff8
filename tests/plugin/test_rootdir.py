"""A plain `pytest` in a project."""

import contextlib
import io
import re

import pytest

from harness.plugin import rootdir

SUITE = """
def test_once(case):
    with open("ran", "a") as file:
        print(case.id, file=file)
"""


@pytest.mark.parametrize("outside", ["the results, not made yet", "the matrix too"])
def test_each_case_runs_once_on_the_workers(standin_host, outside):
    host, project = standin_host, standin_host.project
    host.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "", "PYTEST_PLUGINS": ""}  # our entry point must load it
    (project / "conftest.py").write_text('pytest_plugins = ["harness.plugin"]')
    (project / "pytest.ini").write_text("[pytest]\naddopts = -p harness.plugin")
    (project / "test_suite.py").write_text(SUITE)
    matrix = host.write_matrix("axes: {model: toy, parallel: [tp1, tp2]}")
    results = host.folder / "results"
    options = ["--matrix", matrix.rename(host.folder / matrix.name)] if "matrix" in outside else []

    run = host.finish(host.start("pytest", *options, "--results", results, "-n2", results=results))

    assert "created: 2/2 workers" in run.output
    assert sorted((project / "ran").read_text().split()) == ["toy-tp1", "toy-tp2"]
    assert run.outcomes == {"toy-tp1": "passed", "toy-tp2": "passed"}


@pytest.mark.parametrize(
    ("words", "ours"),
    [
        (["-m", "multicard"], True),
        (["-k", "deepseek_ep"], True),
        (["--case", "m-tp2"], True),
        (["test_label.py::test_label[m-tp2]"], True),
        ([], False),
        (["-k", "test_deepseek_ep"], False),
        (["tests", "-m", "multicard"], False),
    ],
)
def test_only_a_command_that_asks_for_cases_leaves_the_repositorys_own_tests(project, words, ours):
    project.write("pyproject.toml", "[tool.npu-matrix]")
    project.write("tests/test_theirs.py", "def test_deepseek_ep(): pass")
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        pytest.main([*words, "--collect-only", "--import-mode=importlib"], [rootdir])
    assert bool(re.search(r"npu-matrix: 1 case|Nothing was selected from", output.getvalue())) == ours
