"""A release takes the launches that its own case files become, after `lint --fix`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.engines.ascend.release import named_release
from harness.files import ENGINE_PATH
from tests.contract import sources
from tests.importer.test_equivalence import import_and_fix, planned_cases

pytestmark = pytest.mark.contract


def refusals(release, servers, folder):
    given, answers = folder / "launches.json", folder / "answers.json"
    given.write_text(json.dumps(servers))
    path = [
        Path(sources.__file__).parent,
        ENGINE_PATH,
        sources.source_of("vllm", named_release(release).stack["vllm"]),
        sources.source_of("vllm-ascend", release),
    ]
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("refusals.py"), given, answers],
        env={"PYTHONPATH": os.pathsep.join(map(str, path)), "HOME": str(folder)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(answers.read_text())


def require_accepted(cli, folders, release, out):
    report = import_and_fix(cli, folders, release, out)
    servers = {}
    for case_id, case in planned_cases(cli, report, out, release).items():
        servers |= {(case_id, name): server for name, server in case["servers"].items()}
    wrong = [["--tensor-paralel-size", "2"], ["--additional-config", '{"enable_fused_mc2": 7}']]
    bad_servers = [{"argv": ["vllm", "serve", "m", *words], "env": {}} for words in wrong]

    *answers, bad_option, bad_key = refusals(release, [*servers.values(), *bad_servers], out.parent)

    assert "--tensor-paralel-size" in bad_option
    assert "enable_fused_mc2 must be" in bad_key
    assert {name: answer for name, answer in zip(servers, answers, strict=True) if answer} == {}


def test_the_newest_release_takes_its_own_cases(cli, out):
    release = sources.RELEASES[-1]
    tests = sources.source_of("vllm-ascend", release) / "tests"
    require_accepted(cli, [tests / "SIT/cases", tests / "e2e/models/configs"], release, out)


def test_the_release_of_their_time_takes_the_samples(cli, out, samples):
    require_accepted(cli, [samples / "vllm-ascend"], "0.26.0rc1", out)
