"""The workflows' own steps, called from a second repository that `npu-matrix init` has prepared."""

import os
import re
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.results.merged import load_runs
from tests.ci.actions import ROOT, Actions, commit_all, read_workflow

WORKFLOWS = {path.name: read_workflow(path) for path in (ROOT / ".github/workflows").glob("*.yml")}
MATRIX = "backend: cpu\naxes: {model: tiny-qwen, parallel: [tp1, tp2, pp2], graph: eager}"
POOLS = """
pools:
  one: {label: a, backend: cpu, cards: 1, env: {GREETING: "it's $HOME"}, setup: 'echo "$GREETING" > greeting'}
  two: {label: b, backend: cpu, cards: 2, setup: 'test "$GITHUB_RUN_ATTEMPT" = 2'}
"""


@pytest.fixture
def repository(tmp_path, monkeypatch):
    (tmp_path / "repository").mkdir()
    monkeypatch.chdir(tmp_path / "repository")
    return Path.cwd()


@pytest.mark.engine
def test_a_run_goes_from_plan_through_shards_to_the_report_and_a_lost_shard_can_be_rerun(
    repository, tmp_path
):
    assert main(["init", "--backend=cpu"]) == 0
    Path("npu-matrix/matrices/cpu.yaml").write_text(MATRIX)
    Path(".github/pools.yaml").write_text(POOLS)
    commit_all()
    github = Actions(tmp_path, repository, {"event_name": "schedule"})
    inputs = {"tier": "pr", "keyword": "label and not pp2"}

    assert not github.run("npu-matrix-nightly.yml", **inputs)
    assert (github.workspace("CPU / one-1") / "greeting").read_text() == "it's $HOME\n"
    assert "A shard never reported" in github.summary("CPU / Report")

    assert github.run("npu-matrix-nightly.yml", **inputs)
    assert not github.workspace("CPU / one-1").exists()
    assert github.summary("CPU / Report").startswith("## ✅ 2 cases passed")
    assert "tiny_qwen-tp2-eager" in (github.artifact("report-cpu-pr-2") / "index.html").read_text("utf-8")
    assert load_runs(tmp_path / "caches/npu-matrix-history-cpu-pr-1-2")


@pytest.mark.parametrize(
    ("source", "labels", "attempt", "approved"),
    [
        ("us/engine", "", 1, True),
        ("fork/engine", "npu-approved", 1, False),  # the label is from an earlier push
        ("fork/engine", "not-npu-approved", 2, False),
        ("fork/engine", "bug npu-approved", 2, True),
    ],
)
def test_a_forks_commit_reaches_the_cards_only_with_the_label_and_a_rerun(
    repository, tmp_path, source, labels, attempt, approved
):
    workflows = tmp_path / "harness/.github/workflows"
    workflows.mkdir(parents=True)
    (workflows / "pull-request.yml").symlink_to(ROOT / ".github/workflows/pull-request.yml")
    inputs = "{tier: {}, emulate: {}, against: {}, packages: {}}"
    jobs = "{only: {name: Shard, steps: []}}"
    (workflows / "matrix.yml").write_text(f"on: {{workflow_call: {{inputs: {inputs}}}}}\njobs: {jobs}")
    (tmp_path / "gh").write_text(f"#!/bin/sh\nprintf '%s\\n' {labels}")
    (tmp_path / "gh").chmod(0o755)
    event = {"event": {"pull_request": {"head": {"repo": {"full_name": source}}}}}
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    github = Actions(tmp_path, ROOT, event, tmp_path / "harness", env=env, attempt=attempt - 1)

    assert github.run("pr.yml") == approved
    assert "NPU / Emulated / Shard" in github.jobs
    assert ("NPU / Cards / Shard" in github.jobs) == approved
    assert github.jobs["NPU / Report"]["result"] == ("success" if approved else "failure")


def test_no_label_starts_a_run():
    assert "labeled" not in str([workflow["on"] for workflow in WORKFLOWS.values()])


@pytest.mark.parametrize("name", sorted(WORKFLOWS))
def test_actions_are_pinned_permissions_only_read_and_no_input_is_code(name):
    assert WORKFLOWS[name]["permissions"] == {"contents": "read"}
    for job in WORKFLOWS[name]["jobs"].values():
        assert set(job.get("permissions", {}).values()) <= {"read"}
        assert job.get("secrets") != "inherit"
        for step in job.get("steps", []):
            assert "${{" not in step.get("run", "")
            assert "uses" not in step or re.search(r"@[0-9a-f]{40}$", step["uses"])
            assert "overwrite" not in step.get("with", {})
