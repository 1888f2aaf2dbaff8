"""`npu-matrix init`, and runs in a repository that has tests of its own."""

import re
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.errors import HarnessError
from harness.folders import own_folders
from harness.planning.options import OPTIONS
from tests.plugin.project import MATRIX

PYPROJECT = '[tool.pytest.ini_options]\r\nminversion = "99"\r\naddopts = "--their-option"'
TABLE = '[tool.npu-matrix]\nmatrices = "qa/cases"\nsuites = "qa/checks"\nfixtures = "qa/data"\n'
WAIVER = """
waivers: {axes: {parallel: tp2}, check: test_own, shows: wrong, reason: old, link: x, expires: 2999-01-01}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_init_only_adds_and_a_second_one_changes_nothing(folder, capsys):
    Path("pyproject.toml").write_bytes(PYPROJECT.encode())
    Path(".github").mkdir()
    Path(".github/pools.yaml").write_text("ours")
    assert main(["init", "--harness=us/harness@v1"]) == 0
    assert (
        Path("pyproject.toml").read_bytes().startswith(f"{PYPROJECT}\r\n\r\n[tool.npu-matrix]\r\n".encode())
    )
    assert Path(".github/pools.yaml").read_text() == "ours"
    workflow = Path(".github/workflows/npu-matrix-pr.yml").read_text()
    assert "uses: us/harness/.github/workflows/pull-request.yml@v1" in workflow
    assert own_folders().matrices == Path("npu-matrix/matrices")

    before = contents(folder)
    assert main(["init"]) == 0
    assert contents(folder) == before
    assert "kept     .github/pools.yaml" in capsys.readouterr().out


def test_init_keeps_to_the_folders_that_are_in_use(folder):
    Path("matrices").mkdir()
    assert main(["init", "--backend=cpu"]) == 0
    assert own_folders().matrices / "cpu.yaml" == next(Path("matrices").iterdir())


@pytest.mark.parametrize(("backend", "word"), [("ascend", "--tier=pr"), ("ascend", "--emulate"), ("cpu", "")])
def test_the_first_matrices_and_pools_plan_a_deepseek_case_with_ep(folder, capsys, backend, word):
    assert main(["init", f"--backend={backend}"]) == 0
    assert main(["shards", "--json", word or "--backend=cpu"]) == 0
    assert re.search(r"deepseek\w*-tp2_ep", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ('suite = "a"', "pyproject.toml:3: unknown key 'suite'. Did you mean 'suites'?"),
        ('suites = "nowhere"', "pyproject.toml:3: there is no nowhere."),
        ('suites = ["a"]', "pyproject.toml:3: write one path in quotes"),
        ("suites = a", "pyproject.toml is not TOML: .*line 3"),
    ],
)
def test_a_mistake_in_the_table_is_named(folder, line, error):
    Path("pyproject.toml").write_text(f"\ufeff\n[tool.npu-matrix]\n{line}\n", encoding="utf-8")
    with pytest.raises(HarnessError, match=error):
        own_folders()


@pytest.fixture
def repository(project):
    """The project's files in folders that it names, among tests that we could not even import."""
    project.write("qa/cases/m.yaml", MATRIX.replace(": all", ": {pr: none}\ninclude: {parallel: tp1}"))
    project.write("matrices/m.yaml", "not ours: [")
    project.write("qa/data/waivers.yaml", WAIVER)
    project.write("qa/checks/test_own.py", "def test_own(case):\n    assert case.cards == 1, 'wrong'")
    project.write("pyproject.toml", f"{PYPROJECT}\n{TABLE}")
    for name in ("conftest.py", "qa/conftest.py", "tests/conftest.py"):
        project.write(name, "import torch_npu")
    return project


@pytest.mark.parametrize("where", [".", "tests"])
def test_a_run_uses_the_named_folders_and_its_node_ids_can_be_pasted_back(repository, monkeypatch, where):
    monkeypatch.chdir(where)
    whole = repository.run("--case=m-tp2", "-rA")
    assert whole.exit_code == 0, whole.output
    assert "1 waived" in whole.verdict
    printed = re.findall(r"^(?:PASSED|WAIVED) (\S+::\S+)", whole.output, re.MULTILINE)
    assert len(printed) == 3

    # The tier's cover lacks this case. The first ID is as a CI job prints it.
    from_ci = f"_npu-matrix/.venv/lib/site-packages/harness/shipped/suites/{printed[0]}"
    pasted = repository.run(from_ci, printed[-1], f"--results={repository.folder}/pasted")
    pasted.folder = repository.folder / "pasted"
    assert [check.name for check in pasted.cases["m-tp2"].checks] == ["test_label", "test_own"]
    [again] = re.findall(r"\S*::\S+", repository.run(printed[0], "--collect-only", "-q").output)
    assert repository.run(again, "--collect-only").exit_code == 0
    assert "--baselines" not in pasted.cases["m-tp2"].reproduce


def test_help_has_our_options_on_one_screen(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    assert main(["run", "--help"]) == 0
    text = capsys.readouterr().out
    assert all(name in text for name in OPTIONS)
    assert len(text.splitlines()) <= 32
