"""Odd values and hosts end in a verdict or a plain error, and text stays text."""

import errno
import io
import sys

import pytest

from harness.cli.main import main
from harness.files import cache_folder
from tests.plugin.project import MATRIX, NoEngine
from tests.results.runs import result, run_of

COMMANDS = r"a\n::set-output name=x::1\n\x1b[2J##[error]b"


def test_any_value_can_be_measured_or_said(project):
    project.write("matrices/m.yaml", f"{MATRIX}env: {{MAX_TOKEN: 131072, HF_TOKEN: 987654321}}")
    suite = r"""
        def test_own(case, measured):
            measured.update({(1, 2): {3}, "length": 131072, "same": 987654321, "said": "is 987654321 \udc80"})
            measured["itself"] = [measured]
            print("sent 987654321")
            raise AssertionError("half a pair: \ud83d")
    """
    run = project.run(suite=suite)
    assert run.exit_code == 1
    check = run.cases["m-tp1"].checks[1]
    assert check.message == r"half a pair: \ud83d"
    assert [check.measured[key] for key in ("(1, 2)", "length", "said")] == [[3], 131072, r"is *** \udc80"]
    assert "sent ***" in run.output


def test_text_cannot_command_a_terminal_or_a_runner(project, capfd):
    project.write("matrices/m.yaml", f'{MATRIX}exclude: {{parallel: tp2, why: "{COMMANDS}"}}')
    waiver = f'axes: {{model: m}}, check: test_known, shows: b, reason: "{COMMANDS}", link: l'
    project.write("fixtures/waivers.yaml", f"waivers: {{{waiver}, expires: 2999-01-01}}")
    suite = rf"""
        TEXT = "{COMMANDS}"
        def test_known(case): raise AssertionError(TEXT)
        def test_skips(case): pytest.skip(TEXT)
        def test_fails(case, progress):
            progress(TEXT)
            print(TEXT)
            raise AssertionError(TEXT)
    """
    output = project.run("-rA", suite=suite).output
    output += project.run("-k=known").output
    output += project.run("-k=nothing").output
    output += project.run("--case=m-tp2").output
    output += project.command("narrow", "m-tp2").output
    output += capfd.readouterr().err
    assert "set-output" in output
    assert "\x1b" not in output
    assert "##[" not in output
    assert not [line for line in output.splitlines() if line.lstrip().startswith("::")]


def test_a_cache_that_cannot_be_written_is_a_plain_error(project, monkeypatch):
    def prepare(self, progress):
        raise OSError(errno.EROFS, "Read-only file system", str(cache_folder() / "lint"))

    monkeypatch.setattr(NoEngine, "prepare", prepare)
    run = project.run()
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR
    assert "Read-only file system" in run.output
    assert "Set NPU_MATRIX_CACHE" in run.output


def test_an_ascii_locale_can_show_any_name(tmp_path, monkeypatch):
    run_of(result(), not_judged=["微调 skipped"]).save(tmp_path)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["report", str(tmp_path), f"--out={tmp_path}"]) == 0
    assert rb"\u5fae\u8c03 skipped" in sys.stdout.buffer.getvalue()


@pytest.mark.filterwarnings("default")
def test_a_secret_is_hidden_in_all_that_pytest_prints(project, monkeypatch, capfd):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
    project.write("suites/test_broken.py", "import os\nraise ValueError('import ' + os.environ['HF_TOKEN'])")
    suite = """
        import os, warnings
        def test_own(case, progress):
            progress("progress " + os.environ["HF_TOKEN"])
            warnings.warn("warning " + os.environ["HF_TOKEN"])
        def test_without_a_case():
            raise ValueError("failure " + os.environ["HF_TOKEN"])
    """
    output = project.run("--continue-on-collection-errors", "--log-file=log", suite=suite).output
    output += capfd.readouterr().err + (project.folder / "log").read_text()
    assert "abcdefghij" not in output
    for source in ("import", "progress", "warning", "failure"):
        assert f"{source} ***" in output
