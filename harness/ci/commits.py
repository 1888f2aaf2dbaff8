"""Which commit a pool's jobs test, and the proof in a run's record that they did."""

import re
import subprocess
from pathlib import Path

from harness.ci.pools import Pool
from harness.errors import HarnessError
from harness.platforms.platform import Options
from harness.results.record import Run

# A repository that has the file is that project. The names are those in a record's `versions`.
_PROJECTS = {"vllm-ascend": "vllm_ascend/platform.py", "vllm": "vllm/envs.py"}
_COMMIT_IN_VERSION = re.compile(r"\+g([0-9a-f]{7,40})")  # as setuptools-scm writes it
AGAINST = "against "  # before the names of the other build's versions


def project_here() -> str | None:
    """Return the part of the engine that the working folder is a checkout of, if any."""
    for project, file in _PROJECTS.items():
        if Path(file).is_file():
            return project
    return None


def builds_checkout(pool: Pool) -> bool:
    """Return whether the pool's jobs test the working folder, and not a release."""
    if pool.emulate:
        return not pool.release and project_here() == "vllm-ascend"
    return bool(pool.install)


def pool_options(pool: Pool) -> Options:
    """Return the options that plan for a pool. A checkout's features are read from its source."""
    release = pool.release
    if builds_checkout(pool) and project_here() == "vllm-ascend":
        release = "."
    return Options(pool.backend, release=release, soc=pool.soc, planning_only=True, emulate=pool.emulate)


def resolve(revision: str) -> str:
    """Return the commit that a revision names. In CI, a branch exists only under `origin/`."""
    for name in (revision, f"origin/{revision}"):
        commit = git("rev-parse", "--quiet", "--verify", "--end-of-options", f"{name}^{{commit}}")
        if commit:
            return commit.strip()
    raise HarnessError(f"git knows no commit '{revision}' in {Path.cwd()}. Check the name, or fetch it.")


def git(*words: str) -> str:
    """Return what git prints, which is nothing if it fails."""
    return subprocess.run(["git", *words], capture_output=True, errors="replace", timeout=60).stdout


def expected_commits(base: str | None) -> dict[str, str]:
    """Return the `versions` that a run of this checkout must record, with those of its base."""
    project = project_here()
    if project is None:
        raise HarnessError(
            f"a pool has `install`, and {Path.cwd()} is no checkout of {' or '.join(_PROJECTS)}. "
            "To install another engine, use the pool's `setup`."
        )
    commits = {f"{project} commit": resolve("HEAD")}
    if base:
        commits[f"{AGAINST}{project} commit"] = base
    return commits


def wrong_commit(run: Run, planned: Run) -> str:
    """Return which planned commit the run does not show, or ""."""
    for name, wanted in planned.versions.items():
        project = name.removesuffix(" commit")
        version = run.versions.get(project, "")
        seen = run.versions.get(name)
        if not seen and (found := _COMMIT_IN_VERSION.search(version)):  # installed without -e
            seen = found[1]
        if seen and wanted.startswith(seen):
            continue
        had = f"commit {seen}" if seen else f"no commit (version {version or 'unknown'})"
        return f"A shard's record has {had} for '{project}', and the plan is for {wanted[:12]}"
    return ""
