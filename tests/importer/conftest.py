import json

import pytest

from harness.cli.main import main

RELEASE = ("--release", "0.23.0", "--soc", "a3")


@pytest.fixture
def cli(capsys):
    """Runs a command with --json, for its exit code and its object."""

    def run(*words):
        code = main([*map(str, words), "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def import_case(cli, tmp_path, out):
    """Imports a single-node file of one case, for the report."""

    def run(command, **keys):
        case = {"name": "one", "model": "example/m", "envs": {}, "server_cmd": command, **keys}
        (tmp_path / "one.yaml").write_text(json.dumps({"test_cases": [case]}))
        return cli("import", tmp_path / "one.yaml", "--out", out)[1]

    return run
