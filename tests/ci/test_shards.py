import json
import os
import subprocess
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.files import write_atomically
from harness.results.record import CheckResult, load_run
from tests.ci.actions import commit_all
from tests.results.runs import START, result, run_of

ROOT = Path(__file__).parents[2]
MATRIX = """
backend: ascend
models:
  m: {source: org/m, family: fam, heads: 64, experts: 64}
axes: {model: m, parallel: [%s], sleep: [0, 1]}
cover: {pr: all}
"""
A2 = "soc: a2, release: 0.23.0, image: 'engine:v{release}'"
CHECKS = """
import pytest
def test_label(case): pass
def test_load(case): pass
@pytest.mark.check(needs="against")
def test_against(case): pass
"""
OUT = "--out=plan"
SMALL, LARGE = f"small: {{label: two, cards: 2, {A2}}}", f"large: {{label: eight, cards: 8, {A2}}}"


@pytest.fixture
def shards(tmp_path, monkeypatch, capsys):
    """Gives the shards by name, or the error."""
    monkeypatch.chdir(tmp_path)
    write_atomically(tmp_path / "packaged/test_few.py", CHECKS)
    monkeypatch.setattr("harness.selection.PACKAGED", tmp_path / "packaged")

    def plan(layouts, pools, *words):
        Path("m.yaml").write_text(MATRIX % layouts)
        Path("pools.yaml").write_text("pools:\n" + "".join(f"  {pool}\n" for pool in pools))
        code = main(["shards", "--matrix=m.yaml", "--pools=pools.yaml", "--json", *words])
        out, err = capsys.readouterr()
        return {shard["name"]: shard for shard in json.loads(out)["shards"]} if code == 0 else err

    return plan


def cases_by_pool(shards):
    found = {}
    for shard in shards.values():
        found[shard["pool"]] = sorted(found.get(shard["pool"], []) + shard["cases"])
    return found


def test_each_case_runs_once_for_each_chip_and_release_on_the_smallest_runner(shards):
    old = "old: {label: four, cards: 4, soc: a2, release: 0.18.0}"
    narrow, wide = ["m-tp2-sleep0", "m-tp2-sleep1"], ["m-tp4-sleep0", "m-tp4-sleep1"]
    found = cases_by_pool(shards("tp2, tp4", [LARGE, SMALL, old]))
    assert found == {"small": narrow, "large": wide, "old": narrow + wide}


def test_a_case_that_no_pool_can_run_fails_the_plan(shards):
    assert "no pool can run m-tp4-sleep0, which needs 4 cards" in shards("tp2, tp4", [SMALL])


def test_so_does_a_matrix_that_no_pool_has_the_chip_for(shards):
    Path("other.yaml").write_text(MATRIX % "tp1" + "socs: a3")
    assert "no pool has a chip and release that can run" in shards("tp2", [SMALL], "--matrix=other.yaml")


def test_a_case_too_wide_for_one_chip_runs_on_another(shards):
    a3 = "a3: {label: four, cards: 4, soc: a3, release: 0.23.0}"
    assert "m-tp4-sleep0" in cases_by_pool(shards("tp2, tp4", [SMALL, a3], OUT))["a3"]
    assert "needs 4 cards" in load_run(Path("plan/small-1")).left_out[0].reason


def test_a_case_that_spans_hosts_has_a_job_of_its_own(shards):
    cluster = f"pods: {{label: kubectl, cards: 8, cluster: {{hosts: 2}}, {A2}}}"
    found = shards("tp8, dp2_tp8", [cluster, LARGE])
    spanning = [
        (shard["spanning_case"], shard["image"]) for shard in found.values() if shard["pool"] == "pods"
    ]
    assert sorted(spanning) == [("m-dp2_tp8-sleep0", ""), ("m-dp2_tp8-sleep1", "")]


def test_recorded_durations_balance_the_shards(shards):
    hours = {("tp1", 0): 1, ("tp1", 1): 10, ("tp2", 0): 2, ("tp2", 1): 2}
    times = {key: {"started": START, "ended": START + 3600 * long} for key, long in hours.items()}
    run_of(*(result(fields=t, parallel=p, sleep=s) for (p, s), t in times.items())).save(Path("previous/a"))
    found = shards("tp1, tp2", [SMALL.replace("cards: 2", "cards: 2, jobs: 2")], "--previous=previous")
    assert [len(shard["cases"]) for shard in found.values()] == [1, 3]
    assert found["small-1"]["cases"] == ["m-tp1-sleep1"]


def test_there_are_never_more_jobs_than_github_allows(shards):
    knobs = "tp1], knob: {" + ", ".join(f"k{n}: {{env: {{K: {n}}}}}" for n in range(150)) + "}, nz: [0"
    day = {"started": START, "ended": START + 86400}
    cases = [
        result(fields=day, parallel="tp1", sleep=s, nz=0, knob=f"k{n}") for n in range(150) for s in (0, 1)
    ]
    run_of(*cases).save(Path("previous"))
    found = shards(knobs, [SMALL.replace("cards: 2", "cards: 2, jobs: 999")], "--previous=previous")
    assert len(found) == 256
    assert cases_by_pool(found)["small"] == sorted(case.id for case in cases)


def test_a_manual_run_chooses_by_keyword_case_and_release(shards):
    by_keyword = shards("tp2, tp2_ep", [SMALL], "-k=fam_ep and not fam_sleep", "--release=v0.18.0", OUT)
    assert cases_by_pool(by_keyword) == {"small": ["m-tp2_ep-sleep0"]}
    assert by_keyword["small-1"]["image"] == "engine:v0.18.0"
    assert "-k=fam_ep and not fam_sleep\n" in Path("plan/small-1.args").read_text()
    by_case = shards("tp2, tp4", [SMALL, LARGE], "--case=m-tp4-sleep1 m-tp2-sleep0", "-k=", "--release=")
    assert cases_by_pool(by_case) == {"small": ["m-tp2-sleep0"], "large": ["m-tp4-sleep1"]}


@pytest.mark.parametrize(
    ("pool", "word", "error"),
    [
        (SMALL, "-k=nothing_here", "no case that matches -k 'nothing_here'"),
        (SMALL, "--case=m-tp2-sleep0 m-tp9", "has a case m-tp9"),
        (SMALL, "--release=latest", "'latest' is not a release"),
        (SMALL, "--backend=cpu", "has no cpu pool"),
        ("a: {label: b, cards: 2}", "--tier=pr", "pools.yaml:2: a: a pool of NPU runners needs `soc`"),
        (SMALL, "--against=nowhere", "git knows no commit 'nowhere'"),
        (SMALL.replace("cards", "install: make, cards"), OUT, "is no checkout of vllm-ascend or vllm"),
        (SMALL.replace("cards", "env: {A B: 1}, cards"), OUT, "pools.yaml:2"),
        (SMALL.replace("cards", "cache: {paths: a, inputs: b}, cards"), OUT, "git tracks no such file"),
    ],
)
def test_bad_input_names_its_cause(shards, pool, word, error):
    assert error in shards("tp2", [pool], word)


def passed_as_planned(name):
    run = load_run(Path("plan", name))
    run.ended = run.started
    for case in run.cases:
        case.checks = [CheckResult(name=name, outcome="passed") for name in case.not_run]
        case.outcome, case.not_run = "passed", []
    return run


def with_first_case(run, **fields):
    run.cases[0] = run.cases[0].model_copy(update=fields)
    return run


def test_two_runs_of_one_shard_are_refused(shards, capsys):
    [name] = shards("tp2", [SMALL], OUT)
    with_first_case(passed_as_planned(name), outcome="failed").save(Path("results/a", name))
    passed_as_planned(name).save(Path("results/b", name))
    assert main(["report", "results", "--plan=plan"]) == 2
    assert f"two runs are in folders named {name}" in capsys.readouterr().err


def test_a_short_release_names_the_image_in_full(shards):
    assert shards("tp2", [SMALL.replace("0.23.0", "0.23")])["small-1"]["image"] == "engine:v0.23.0"


def test_a_plan_that_cannot_be_written_is_a_plain_error(shards):
    Path("plan").touch()
    assert "cannot write the plan into plan" in shards("tp2", [SMALL], OUT)


def test_the_gate_allows_the_checks_that_the_plan_left_out(project):
    assert project.command("shards", "-k=test_label", "--out=plan").exit_code == 0
    project.run("@plan/a2-1.args", "--results=results/a2-1")
    gate = project.command("report", "results", "--plan=plan")
    assert gate.exit_code == 0
    assert "(2 only in part). Not judged in full: test_accuracy not run (2 cases)." in gate.output


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda run: run, ""),
        (lambda run: None, "A shard never reported"),
        (lambda run: run.model_copy(update={"cases": []}), "A shard ended before it ran the case"),
        (lambda run: run.model_copy(update={"release": "0.18.0"}), "A runner has a2 0.18.0"),
        (lambda run: run.model_copy(update={"release": "0.23.0.post1"}), ""),
        (lambda run: run.model_copy(update={"release": "0.23.0rc1"}), "A runner has a2 0.23.0rc1"),
        (lambda run: run.model_copy(update={"soc": "emulated"}), "A shard ran on an emulated device"),
        (lambda run: run.model_copy(update={"tier": "weekly"}), "A shard ran the weekly tier"),
        (lambda run: run.model_copy(update={"recording": True}), "A shard ran with --record"),
        (lambda run: with_first_case(run, outcome="skipped"), "Every check of a planned case was skipped"),
        # Its own record lacks nothing, as when the runner had no file with that check.
        (lambda run: with_first_case(run, checks=run.cases[0].checks[:1]), "were planned, and not test"),
    ],
)
def test_the_report_fails_unless_the_whole_plan_came_back(shards, spoil, words):
    pools = [SMALL.replace("0.23.0", "0.23"), LARGE.replace("0.23.0", "0.23")]
    names = list(shards("tp2, tp4", pools, OUT))
    for name in names:
        run = passed_as_planned(name)
        if run := spoil(run) if name == names[0] else run:
            run.save(Path("results", name))
    assert main(["report", "results", "--plan=plan"]) == int(bool(words))
    assert words in Path("report/summary.md").read_text(encoding="utf-8")


@pytest.fixture
def checkout(shards):
    """The commits of a base and of a change to it, in a checkout of vLLM."""
    write_atomically(Path("vllm/envs.py"), "")
    return commit_all("The base"), commit_all("The change")


def test_the_gate_wants_the_commit_under_test_and_its_base_in_the_record(shards, checkout):
    base, head = checkout
    assert "small tests a release. Give it `install`" in shards("tp2", [SMALL], "--against=HEAD^")
    [name] = shards("tp2", [SMALL.replace("cards", "install: make, cards")], "--against=HEAD^", OUT)
    assert "test_against" in load_run(Path("plan", name)).cases[0].not_run
    right = {"vllm commit": head[:12], "against vllm commit": base[:12]}
    for versions, words in [
        (right, ""),
        (right | {"vllm commit": "", "vllm": f"0.23.1.dev4+g{head[:9]}.empty"}, ""),
        (right | {"vllm commit": "", "vllm": "0.23.0"}, "has no commit (version 0.23.0)"),
        (right | {"vllm commit": base[:12]}, f"has commit {base[:12]}"),
        (right | {"against vllm commit": head[:12]}, f"the plan is for {base[:12]}"),
    ]:
        run = passed_as_planned(name).model_copy(update={"versions": versions, "release": "0.24.0"})
        run.save(Path("results", name))
        assert main(["report", "results", "--plan=plan"]) == int(bool(words))
        assert words in Path("report/summary.md").read_text(encoding="utf-8").replace("\\", "")


def test_a_pool_that_tests_a_release_in_the_engines_repository_is_named(shards, checkout):
    [name] = shards("tp2", [SMALL], OUT)
    passed_as_planned(name).save(Path("results", name))
    assert main(["report", "results", "--plan=plan"]) == 0
    assert "tests a release, and not this commit" in Path("report/summary.md").read_text(encoding="utf-8")


def test_a_shards_script_installs_the_base_apart_and_stops_at_the_first_error(shards, checkout):
    install = """install: 'echo "$PWD $VIRTUAL_ENV $NOTE" >> "$LOG"; cd /; $LAST; true'"""
    pool = SMALL.replace("cards", f"""{install}, env: {{NOTE: "$(id)"}}, cards""")
    shards("tp2", [pool], "--against=HEAD^", OUT)
    Path("base").mkdir()
    write_atomically(
        Path("bin/python3"), '#!/bin/sh\nmkdir -p $4/bin; echo "export VIRTUAL_ENV=$4" > $4/bin/activate'
    )
    Path("bin/python3").chmod(0o755)
    env = {"PATH": f"{Path('bin').absolute()}:{os.defpath}", "LOG": str(Path("log").absolute())}
    command = ["bash", "plan/small-1.sh", "install_engine"]
    assert subprocess.run(command, env=env).returncode == 0
    here = Path.cwd()
    assert Path("log").read_text().splitlines() == [f"{here}  $(id)", f"{here}/base ./.base $(id)"]
    assert subprocess.run(command, env=env | {"LAST": "false"}).returncode == 1


def test_a_cache_is_renewed_when_its_inputs_change_and_only_then(shards, checkout):
    def key_after_changing(file):
        write_atomically(Path(file), "changed")
        commit_all()
        pool = SMALL.replace("cards", "cache: {paths: build, inputs: vllm}, cards")
        return shards("tp2", [pool])["small-1"]["cache_key"]

    assert key_after_changing("README") == key_after_changing("NEWS") != key_after_changing("vllm/envs.py")


@pytest.mark.parametrize("tier", ["pr", "nightly", "weekly"])
def test_the_shipped_pools_can_run_the_shipped_matrices(tier, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    assert main(["shards", "--tier", tier, "--json"]) == 0
    shards = json.loads(capsys.readouterr().out)["shards"]
    with_ge = {
        shard["release"] for shard in shards if any("ge" in case.split("-") for case in shard["cases"])
    }
    assert with_ge == (set() if tier == "pr" else {"0.11.0"})
    assert any(shard["spanning_case"] for shard in shards) == (tier == "weekly")
