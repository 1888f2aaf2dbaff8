"""The fork server, with the import of the engine replaced."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from harness.files import ENGINE_PATH
from harness.services.tree import ProcessSpec, ProcessTree
from harness.services.warm import WarmInterpreters
from tests.services.processes import alive, wait_for

FAKE_PRELOAD = """
import os, sys, types
module = sys.modules["npu_matrix_engine.preload"] = types.ModuleType("preload")
module.preload = lambda: os.environ.update(AT_IMPORT=os.environ["SETTING"], IMPORTER=str(os.getpid()))
"""
SERVER = """
import json, os, sys, tempfile
print(json.dumps({**os.environ, "arguments": sys.argv[1:], "temporary": tempfile.gettempdir()}))
sys.exit(7)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAKE_PRELOAD)
    (tmp_path / "fake_server.py").write_text(SERVER)

    def run(warm, **settings):
        env = {"PYTHONPATH": os.pathsep.join([str(ENGINE_PATH), str(tmp_path)]), **settings}
        log, scratch = tmp_path / "log", str(tmp_path / "scratch")
        log.write_text("")
        order = ProcessSpec(
            ["python", "-m", "fake_server", "serve"], {**env, "TMPDIR": scratch}, str(log), scratch, 0
        )
        tree = ProcessTree(warm.new_supervisor(Path(sys.executable), env), order, [])
        assert tree.ended.wait(20)
        assert tree.stop()
        return tree.pid and {**json.loads(log.read_text()), "ending": tree.how_it_ended()}

    return run


def test_processes_of_one_run_share_an_interpreter_until_the_last_lets_go(run, tmp_path):
    first, second = WarmInterpreters(str(tmp_path)), WarmInterpreters(str(tmp_path))
    seen = run(first, SETTING="a")
    assert (seen["arguments"], seen["ending"]) == (["serve"], "exited with code 7")
    assert seen["temporary"] == str(tmp_path / "scratch")
    assert run(second, SETTING="a")["IMPORTER"] == seen["IMPORTER"]
    interpreter = psutil.Process(int(seen["IMPORTER"]))
    first.close()
    assert run(second, SETTING="a")["IMPORTER"] == seen["IMPORTER"]
    second.close()
    wait_for(lambda: not alive([interpreter]))


def test_what_is_read_at_import_is_honoured_and_few_interpreters_are_kept(run, tmp_path):
    warm = WarmInterpreters(str(tmp_path))
    oldest = psutil.Process(int(run(warm, SETTING="a")["IMPORTER"]))
    assert [run(warm, SETTING=value)["AT_IMPORT"] for value in "bcd"] == ["b", "c", "d"]
    wait_for(lambda: not alive([oldest]))
    warm.close()


def test_a_failed_import_starts_no_server(run, tmp_path):
    warm = WarmInterpreters(str(tmp_path))
    assert run(warm) is None
    warm.close()
