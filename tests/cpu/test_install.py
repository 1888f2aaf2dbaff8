"""`setup-cpu`, with uv replaced."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from uv import find_uv_bin

from harness.cli.main import main
from harness.engines import environments
from harness.engines.cpu import install
from harness.engines.detect import open_engine
from harness.engines.environments import uv_settings
from harness.errors import HarnessError
from harness.platforms.platform import Options


@pytest.fixture
def uv_calls(monkeypatch, tmp_path):
    calls = []

    def uv(*arguments):
        calls.append(arguments)
        if arguments[0] == "venv":
            Path(arguments[-1], "lib/python3.11/site-packages").mkdir(parents=True)
            Path(arguments[-1], "bin").mkdir()
            Path(arguments[-1], "bin/python").symlink_to(sys.executable)

    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path))
    monkeypatch.setattr(environments, "uv", uv)
    monkeypatch.setattr(install, "_DISK_BYTES", 1)
    monkeypatch.setattr(environments.ctypes, "CDLL", lambda name: None)
    monkeypatch.setenv("CXX", sys.executable)
    return calls


def test_without_an_engine_planning_works_and_running_names_the_remedy(uv_calls):
    engine = open_engine(Options("cpu"))
    assert engine.describe() == {"vllm": "0.32.0+cpu (assumed)"}
    assert engine.lint([]) == {}
    with pytest.raises(HarnessError, match="Run: npu-matrix setup-cpu"):
        engine.prepare(print)


def test_two_at_once_and_one_after_install_once(uv_calls):
    threads = [threading.Thread(target=install.install, args=(print,)) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    install.install(print)
    assert [call[0] for call in uv_calls] == ["venv", "pip", "pip"]
    open_engine(Options("cpu")).prepare(print)


def test_an_interrupted_installation_does_not_count_and_is_done_again(uv_calls, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(environments, "declare_package", interrupt)
        assert main(["setup-cpu"]) == 130
    with pytest.raises(HarnessError, match="not installed"):
        open_engine(Options("cpu")).prepare(print)
    install.install(print)
    assert open_engine(Options("cpu")).describe() == {"vllm": "0.32.0+cpu"}


def test_what_the_host_lacks_is_named_before_any_download(uv_calls, monkeypatch, capsys):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(environments.ctypes, "CDLL", missing)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["setup-cpu"]) == 2
    assert "needs g++ and libnuma. Run `apt-get install g++ libnuma1`" in capsys.readouterr().err
    assert not uv_calls


def test_too_little_disk_is_told(uv_calls, monkeypatch):
    monkeypatch.setattr(install, "_DISK_BYTES", 10**18)
    with pytest.raises(HarnessError, match=r"The CPU engine needs .* GB free"):
        install.install(print)


def test_uv_trusts_the_systems_certificates(monkeypatch):
    """By the variable that the installed uv documents, so that a private CA works."""
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    calls = []
    run = subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda command, env, **_: calls.append(env) or run(["true"]))
    environments.uv("venv")
    [variable] = [name for name in calls[0] if name not in os.environ and re.search("UV_.*(CERT|TLS)", name)]
    assert variable in run([find_uv_bin(), "help", "venv"], capture_output=True, text=True).stdout


def test_uv_looks_where_pip_would(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    file = tmp_path / "pip.conf"
    file.write_text(
        "[global]\nindex-url = https://a.example/simple\nextra-index-url = https://b.example/simple\n"
        f"[install]\nfind_links =\n  {tmp_path}\n  {tmp_path}/gone\n  https://c.example/wheels\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(file))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://d.example/simple")
    settings = uv_settings()
    assert settings["UV_INDEX_URL"] == "https://a.example/simple"
    assert settings["UV_EXTRA_INDEX_URL"] == "https://d.example/simple"
    assert settings["UV_FIND_LINKS"] == f"{tmp_path},https://c.example/wheels"
