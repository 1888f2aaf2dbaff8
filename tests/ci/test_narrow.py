import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness.diagnose.narrow import Narrowing, answer
from harness.engines.detect import open_engine
from harness.matrix.loading import read_matrix
from harness.planning.planner import Planner
from harness.platforms.platform import Options
from harness.results.record import CheckResult
from tests.results.runs import CRASH, result

MATRIX = """
backend: ascend
models:
  m: {source: org/m, heads: 64, experts: 64}
axes:
  model: m
  parallel: [tp1, tp2, dp2, tp2_ep, dp2_ep, dp2_tp2_ep, pp2]
  graph: [eager, acl, acl_decode]
  sleep: [0, 1, 2]
  comm: {plain: {}, aiv: {env: {HCCL_OP_EXPANSION_MODE: AIV}}}
"""


@pytest.fixture
def narrow(tmp_path):
    (tmp_path / "m.yaml").write_text(MATRIX)
    engine = open_engine(Options("ascend", release="0.23.0", soc="a2", planning_only=True))
    planner = Planner([read_matrix(tmp_path / "m.yaml")], engine, None)

    def search(says):
        tried = ["m-dp2_tp2_ep-acl_decode-sleep2-aiv"]

        def attempt(case):
            tried.append(case.id)
            return {True: "fails", False: "passes", None: "unclear"}[says(case)]

        narrowing = Narrowing(planner, planner.case(tried[0]), attempt)
        smallest = narrowing.smallest()
        assert says(smallest)
        assert len(set(tried)) == len(tried) <= 8
        return narrowing.conclusion(smallest)

    return search


@pytest.mark.parametrize(
    ("fault", "conclusion"),
    [
        (lambda c: c.parallel.ep and c.sleep == 2, "fails only with EP and sleep 2"),
        (lambda c: c.parallel.ep and c.sleep > 0, "fails only with EP and sleep"),
        (lambda c: c.parallel.dp > 1 and c.graph != "eager", "fails only with dp2 and graph acl_decode"),
        (lambda c: c.parallel.dp > 1 and c.parallel.ep, "fails only with dp2_ep"),
        (lambda c: c.cards == 4 and c.axes["comm"] == "aiv", "fails only with dp2_tp2_ep and comm aiv"),
        (lambda c: True, "fails even in its simplest case"),
        (
            lambda c: None if c.graph == "eager" else c.sleep == 2,
            "fails only with sleep 2; whether it needs graph acl_decode could not be tried or judged",
        ),
    ],
)
def test_a_fault_is_named_within_eight_launches(narrow, fault, conclusion):
    assert narrow(fault) == conclusion


def test_only_the_same_failure_counts():
    like = result("failed", check="test_waking")
    like.checks.insert(0, CheckResult(name="test_broken_itself", outcome="error"))
    elsewhere = result("failed", check="test_load")
    assert answer(result("failed", check="test_waking"), like) == "fails"
    assert answer(result(), like) == "passes"
    assert answer(elsewhere, like) == "unclear"
    assert answer(result("failed", check="test_waking", fields={"cause": CRASH}), like) == "unclear"
    elsewhere.checks.append(CheckResult(name="test_waking", outcome="passed"))
    assert answer(elsewhere, like) == "passes"


def test_a_case_that_was_not_judged_is_neither_good_nor_bad():
    said = [answer(result(outcome), None) for outcome in ("passed", "failed", "error", "skipped")]
    assert said == ["passes", "fails", "unclear", "unclear"]


def test_a_pass_without_the_check_that_failed_is_not_good():
    like = result("failed", check="test_waking")
    assert answer(result(fields={"not_run": ["test_waking"]}), like) == "unclear"
    skipped = result(check="test_waking")
    skipped.checks[1].outcome = "skipped"
    assert answer(skipped, like) == "unclear"


def test_the_bisect_command_brings_your_own_checks_to_the_engines_checkout(project, tmp_path, monkeypatch):
    project.write("suites/test_own.py", "def test_own(case): assert False")
    words = shlex.split(json.loads(project.command("narrow", "m-tp1", "--json").output)["bisect"])[4:]
    (checkout := tmp_path / "engine").mkdir()
    monkeypatch.chdir(checkout)
    assert project.command(*words).exit_code == 1

    monkeypatch.chdir(checkout)
    words = [word for word in words if not word.startswith(("--project", "--baselines"))]
    without = project.command(*words, f"--matrix={project.folder / 'matrices'}")
    assert without.exit_code == 128, without.output
    assert "failed in test_own, and no suite here has that check" in without.output


def test_the_command_narrows_and_its_bisection_skips_what_cannot_be_judged(standin_host):
    def shell(command):
        env = os.environ | standin_host.env
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        return subprocess.check_output(command, shell=True, cwd=standin_host.project, env=env, text=True)

    shell("git init -q && git config user.name test && git config user.email test@example.org")
    for subject, fault in [("good", ""), ("cannot start", "exit"), ("mended", ""), ("bad", "die")]:
        standin_host.write_matrix(f"axes: {{model: toy, parallel: tp2}}\nenv: {{STANDIN_FAULT: '{fault}'}}")
        shell(f"git add matrices && git commit -qm '{subject}'")
    found = json.loads(shell("npu-matrix narrow toy-tp2 --json"))
    assert found["conclusion"] == "test_label of toy fails even in its simplest case"
    shell(f"git bisect start HEAD HEAD~3 && git checkout -q refs/bisect/bad~2 && {found['bisect']}")
    verdicts = re.findall(r"^# ([a-z ]+): \[\w+\] (.*)", shell("git bisect log"), re.M)
    assert verdicts[2:] == [("skip", "cannot start"), ("good", "mended"), ("first bad commit", "bad")]
