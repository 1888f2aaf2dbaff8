"""Plays the part of GitHub Actions: runs our workflows' own steps, each job in a workspace of its own.

Jobs run on this machine, never in their container. Of the actions, it has those that we use.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
_EXPRESSION = re.compile(r"\$\{\{ (.*?) \}\}")
_TOKEN = re.compile(r"'[^']*'|&&|\|\||!=|!|[A-Za-z_][\w.-]*\(?")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not ", "!=": "!=", "true": "True", "false": "False"}


def read_workflow(file):
    return yaml.safe_load(re.sub("(?m)^on:", '"on":', file.read_text()))


def evaluate(expression, context):
    def translate(token):
        word = token[0]
        if word[0] == "'" or word[-1] == "(":
            return word
        return _OPERATORS.get(word) or repr(_look_up(word, context))

    functions = {"always": lambda: True, "cancelled": lambda: False, "fromJSON": json.loads}
    return eval(_TOKEN.sub(translate, expression).strip(), functions)


def _look_up(name, context):
    value = context
    for key in name.split("."):
        value = value.get(key, "") if isinstance(value, dict) else ""
    return value


def fill(value, context):
    """Return the value with its expressions worked out. One that stands alone keeps its type."""
    if isinstance(value, dict):
        return {key: fill(item, context) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if value.count("${{") == 1 and (whole := _EXPRESSION.fullmatch(value)):
        return evaluate(whole[1], context)
    return _EXPRESSION.sub(lambda found: str(evaluate(found[1], context)), value)


def holds(step, context, succeeded):
    """Return whether a step or a job runs. Unless its condition asks for a status, a failure skips it."""
    condition = _EXPRESSION.sub(r"\1", step.get("if", "true"))
    if not succeeded and not re.search(r"always\(|cancelled\(", condition):
        return False
    return bool(evaluate(condition, context))


@dataclass
class Actions:
    """One run of a workflow of `repository`. Calling `run` again is "Re-run failed jobs"."""

    folder: Path
    repository: Path
    github: dict = field(default_factory=dict)  # more of that context
    harness: Path = ROOT  # the repository that the caller's `uses:` names
    install: bool = False  # really install the harness, in place of a link to this environment
    env: dict = field(default_factory=dict)
    attempt: int = 0
    jobs: dict = field(default_factory=dict)  # by their names as GitHub shows them
    seconds: dict = field(default_factory=dict)

    def run(self, name, **inputs):
        """Return whether every job succeeded."""
        self.attempt += 1
        return self._workflow(self.repository / ".github/workflows" / name, inputs, "")

    def workspace(self, job):
        return self.folder / f"{self.attempt}-{job.replace(' / ', '-')}"

    def summary(self, job):
        return Path(f"{self.workspace(job)}.GITHUB_STEP_SUMMARY").read_text("utf-8")

    def artifact(self, name):
        return self.folder / "artifacts" / name

    def _workflow(self, file, given, prefix):
        workflow = read_workflow(file)
        inputs = dict(given)
        if prefix:
            declared = workflow["on"]["workflow_call"]["inputs"]
            assert given.keys() <= declared.keys()
            inputs = {name: given.get(name, declared[name].get("default")) for name in declared}
        github = {"run_id": 1, "run_attempt": self.attempt, "repository": "us/engine", **self.github}
        context = {"inputs": inputs, "github": github, "job": {"workflow_repository": "harness"}}
        context["env"] = fill(workflow.get("env", {}), context)
        ended = {}
        for key, job in workflow["jobs"].items():
            needs = job.get("needs", [])
            needs = {name: ended[name] for name in ([needs] if isinstance(needs, str) else needs)}
            ended[key] = self._job(job, context | {"needs": needs}, prefix)
        return all(job["result"] != "failure" for job in ended.values())

    def _job(self, job, context, prefix):
        if not holds(job, context, all(need["result"] == "success" for need in context["needs"].values())):
            return {"result": "skipped"}
        if "uses" in job:
            file = self.harness / ".github/workflows" / Path(job["uses"].partition("@")[0]).name
            passed = self._workflow(file, fill(job.get("with", {}), context), f"{prefix}{job['name']} / ")
            return {"result": "success" if passed else "failure"}
        entries = fill(job.get("strategy", {}).get("matrix", {}).get("include", [{}]), context)
        results = []
        for index, entry in enumerate(entries):
            own = context | {"matrix": entry, "strategy": {"job-index": index}, "steps": {}}
            name = prefix + fill(job["name"], own)
            if self.jobs.get(name, {}).get("result") != "success":
                started = time.monotonic()
                self.jobs[name] = self._steps(job, own, self.workspace(name))
                self.seconds[name] = round(time.monotonic() - started, 1)
            results.append(self.jobs[name])
        return min(results, key=lambda ended: ended["result"] == "success")

    def _steps(self, job, context, workspace):
        workspace.mkdir(parents=True)
        env = context["env"] | fill(job.get("env", {}), context)
        succeeded = True
        for step in job["steps"]:
            if not holds(step, context, succeeded):
                continue
            if "uses" in step:
                succeeded &= self._action(step["uses"], fill(step.get("with", {}), context), workspace)
            elif "nstall the harness" in step.get("name", "") and not self.install:
                (workspace / "_npu-matrix").mkdir(exist_ok=True)
                (workspace / "_npu-matrix/.venv").symlink_to(sys.prefix)
            else:
                own = env | fill(step.get("env", {}), context)
                succeeded &= self._shell(step["run"], own, workspace)
                env |= _take_values(Path(f"{workspace}.GITHUB_ENV"))
                outputs = _take_values(Path(f"{workspace}.GITHUB_OUTPUT"))
                context["steps"][step.get("id")] = {"outputs": outputs}
        outputs = fill(job.get("outputs", {}), context)
        return {"result": "success" if succeeded else "failure", "outputs": outputs}

    def _shell(self, script, own, workspace):
        env = os.environ | self.env | {name: str(value) for name, value in own.items()}
        env |= {
            name: f"{workspace}.{name}" for name in ("GITHUB_ENV", "GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")
        }
        env |= {"GITHUB_RUN_ATTEMPT": str(self.attempt), "GITHUB_REPOSITORY": "us/engine"}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
        return subprocess.run(command, cwd=workspace, env=env, timeout=900).returncode == 0

    def _action(self, action, given, workspace):
        """Return whether it succeeded."""
        name = action.removeprefix("actions/").partition("@")[0]
        path = workspace / given.get("path", "")
        if name == "checkout":
            self._check_out(given, path)
        elif name == "upload-artifact":
            if self.artifact(given["name"]).exists():
                return False
            if path.exists():
                shutil.copytree(path, self.artifact(given["name"]), ignore=shutil.ignore_patterns(".*"))
        elif name == "download-artifact":
            found = list(self.folder.glob(f"artifacts/{given.get('pattern') or given['name']}"))
            for stored in found:
                shutil.copytree(stored, path, dirs_exist_ok=True)
            return bool(found) or "pattern" in given
        elif name == "cache/save" and path.exists():
            shutil.copytree(path, self.folder / "caches" / given["key"], dirs_exist_ok=True)
        elif name == "cache/restore":
            for key in (given["key"], *given.get("restore-keys", "").split()):
                if found := list(self.folder.glob(f"caches/{key}*")):
                    shutil.copytree(max(found), path, dirs_exist_ok=True)
                    break
        else:
            assert name in ("setup-python", "cache/save"), name
        return True

    def _check_out(self, given, path):
        if "repository" in given and not self.install:
            return
        source = self.harness if "repository" in given else self.repository
        subprocess.run(["git", "init", "-q", path], check=True)
        depth = [] if given.get("fetch-depth") == "0" else ["--depth=1"]
        fetch = ["fetch", "-q", "--update-shallow", *depth, source.as_uri(), given.get("ref") or "HEAD"]
        for words in (fetch, ["checkout", "-q", "FETCH_HEAD"]):
            subprocess.run(["git", "-C", path, *words], check=True)


def _take_values(file):
    """Return the NAME=VALUE lines that a step wrote, and remove them."""
    lines = file.read_text().splitlines() if file.exists() else []
    file.unlink(missing_ok=True)
    return dict(line.split("=", 1) for line in lines)


def commit_all(message="A change"):
    """Commit the working folder, and return the commit."""
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "add", "-A"], check=True)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *author, "commit", "-qm", message, "--allow-empty"], check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
