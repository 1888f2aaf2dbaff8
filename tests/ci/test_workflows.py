"""Plays the part of GitHub for matrix.yml: its own commands, with each job in a workspace of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness.results.merged import load_runs

FOLDER = Path(__file__).parents[2] / ".github/workflows"
WORKFLOWS = {
    path.name: yaml.safe_load(re.sub("(?m)^on:", '"on":', path.read_text())) for path in FOLDER.glob("*.yml")
}

CHECKOUT = {
    "matrices/small.yaml": "backend: cpu\naxes: {model: tiny-qwen, parallel: [tp1, tp2, pp2], graph: eager}",
    ".github/pools.yaml": "pools:\n  one: {label: a, backend: cpu, cards: 1}\n"
    "  two: {label: b, backend: cpu, cards: 2}",
}
# What each condition comes to in a scheduled CPU run.
CONDITIONS = {
    "always()": True,
    "inputs.backend == 'cpu'": True,
    "${{ !matrix.spanning_case }}": True,
    "matrix.spanning_case": False,
    "always() && matrix.spanning_case": False,
    "${{ !cancelled() && github.event_name == 'schedule' }}": True,
}


class Actions:
    def __init__(self, folder, **inputs):
        self.folder = folder
        self.artifacts = folder / "artifacts"
        self.context = {f"inputs.{name}": value for name, value in inputs.items()}
        self.context |= {"github.run_id": 1, "github.run_attempt": 1, "strategy.job-index": 0}

    def run(self, name, workspace, **context):
        """Whether every step succeeded."""
        job, workspace = WORKFLOWS["matrix.yml"]["jobs"][name], self.folder / workspace
        self.context |= context
        for file, text in CHECKOUT.items():
            (workspace / file).parent.mkdir(parents=True)
            (workspace / file).write_text(text)
        (workspace / ".harness").symlink_to(sys.prefix)  # in place of the Install step
        succeeded = True
        for step in job["steps"]:
            if not (CONDITIONS[step["if"]] if "if" in step else succeeded) or step.get("name") == "Install":
                continue
            if "run" in step:
                succeeded &= self._shell(step["run"], job.get("env", {}) | step.get("env", {}), workspace)
            elif "-artifact@" in step["uses"]:
                self._artifact(step["uses"], self._filled(step["with"]), workspace)
        return succeeded

    def _filled(self, values):
        def fill(text):
            return re.sub(r"\$\{\{ (.*?) \}\}", lambda match: str(self.context[match[1]]), str(text))

        return {name: fill(text) for name, text in values.items()}

    def _shell(self, script, env, workspace):
        files = {name: str(workspace / name) for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
        env = os.environ | files | self._filled(env)
        return subprocess.run(command, cwd=workspace, env=env, timeout=600).returncode == 0

    def _artifact(self, action, given, workspace):
        if "upload" in action:
            paths = given["path"].split()  # one folder is stored as its contents, several under their names
            for path in paths:
                shutil.copytree(
                    workspace / path, self.artifacts / given["name"] / (path if paths[1:] else "")
                )
        else:
            for stored in self.artifacts.glob(given.get("pattern") or given["name"]):
                shutil.copytree(stored, workspace / given.get("path", ""), dirs_exist_ok=True)


@pytest.mark.engine
def test_the_workflow_goes_from_plan_through_shards_to_the_report(tmp_path):
    github = Actions(tmp_path, tier="pr", backend="cpu", keyword="label and not pp2", cases="", release="")
    assert github.run("plan", "plan")
    jobs = json.loads((tmp_path / "plan/GITHUB_OUTPUT").read_text().removeprefix("jobs="))
    assert [(job["name"], job["label"]) for job in jobs] == [("one-1", "a"), ("two-1", "b")]
    for job in jobs:
        assert github.run("shard", job["name"], **{f"matrix.{key}": value for key, value in job.items()})

    assert github.run("report", "report", **{"needs.shard.result": "success"})
    assert (tmp_path / "report/GITHUB_STEP_SUMMARY").read_text("utf-8").startswith("## ✅ 2 cases passed")
    assert "tiny_qwen-tp2-eager" in (github.artifacts / "report/index.html").read_text("utf-8")
    assert len(load_runs(tmp_path / "report/previous")) == 2

    for artifact in ("report", "results-two-1"):
        shutil.rmtree(github.artifacts / artifact)
    assert not github.run("report", "again")
    assert "A shard never reported" in (tmp_path / "again/GITHUB_STEP_SUMMARY").read_text("utf-8")


@pytest.mark.parametrize("name", sorted(WORKFLOWS))
def test_actions_are_pinned_permissions_are_minimal_and_no_input_is_code(name):
    assert WORKFLOWS[name]["permissions"] == {"contents": "read"}
    for job in WORKFLOWS[name]["jobs"].values():
        assert not job.keys() & {"permissions", "secrets"}
        for step in job.get("steps", []):
            assert "${{" not in step.get("run", "")
            assert "uses" not in step or re.search(r"@[0-9a-f]{40}$", step["uses"])
