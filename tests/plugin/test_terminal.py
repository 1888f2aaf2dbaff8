"""What a user reads while a run goes on, and at its end."""

import io
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.errors import HarnessError
from harness.results.live import LiveView
from tests.plugin.project import NoEngine


@pytest.mark.parametrize("ci", ["", "true"])
def test_a_set_up_error_is_said_once_for_each_case(project, monkeypatch, ci):
    monkeypatch.setenv("CI", ci)

    def fetch_model(self, case, progress):
        raise HarnessError("org/m is not there.\nFetch it with: some command")

    monkeypatch.setattr(NoEngine, "fetch_model", fetch_model)
    run = project.run("--case=m-tp1", suite="def test_a(case): pass\ndef test_b(case): pass")
    assert run.exit_code == 1
    assert run.output.count("Fetch it with: some command") == 1
    assert "since earlier" not in run.output
    assert "3 later checks could not run" in run.output
    assert "1 error, 3 not run" in run.output


def test_the_summary_names_every_failed_check(project):
    suite = "def test_a(case): assert 0, 'first'\ndef test_b(case): assert 0, 'second'"
    summary = project.run("--case=m-tp1", suite=suite).output.partition("= npu-matrix =")[2]
    assert "    test_a: first\n    test_b: second\n" in summary


def test_the_live_view_shows_cards_and_the_latest_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    log, screen = tmp_path / "debug.log", io.StringIO()
    log.touch()
    view = LiveView(3, {"m-tp2": (2, 3)}, log, screen)
    view.begin("m-tp2", "test_label")
    log.write_text("12:00 pid 1 INFO harness.services.deployment: m-tp2: loading [bold]weights\n")
    view.close()
    assert re.search(r"2-3 +m-tp2 +0:00:0\d +loading \[bold\]weights", screen.getvalue())
    assert "0 of 3 cases done, 2 waiting" in screen.getvalue()


def test_on_a_terminal_the_view_replaces_the_lines_of_progress(standin_host):
    standin_host.write_matrix("axes: {model: toy, parallel: [tp1, tp2]}")
    (standin_host.project / "test_own.py").write_text("def test_own(server, progress): progress('at work')")
    command = [Path(sys.executable).with_name("npu-matrix"), "run", "test_own.py"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env |= {**standin_host.env, "TERM": "xterm", "COLUMNS": "100"}
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, cwd=standin_host.project, env=env, stdout=theirs, stderr=theirs) as run:
        os.close(theirs)
        screen = read_until_closed(ours)
    assert run.returncode == 0, screen
    assert "2 of 2 cases done" in screen
    assert screen.count("PASSED  toy-tp2") == 2  # as it ends, and in the summary
    assert not re.search(r"\d\d:\d\d:\d\d (toy-tp\d: at work|\[1/2\])", screen)
    assert screen.index("2 of 2 cases done") < screen.index("2 passed")


def read_until_closed(terminal):
    data = b""
    with os.fdopen(terminal, "rb", buffering=0) as file:
        try:
            while chunk := file.read(65536):
                data += chunk
        except OSError:  # Linux's end of file, for a terminal
            pass
    return data.decode()
