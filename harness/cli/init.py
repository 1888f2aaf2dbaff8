"""`npu-matrix init`: adds what a repository needs to run matrices, and overwrites nothing."""

import argparse
import json
import os
import re
from importlib.metadata import distribution
from pathlib import Path

from harness.engines.emulated.sources import VLLM_PINS
from harness.errors import HarnessError
from harness.folders import PYPROJECT, Folders, own_folders

_HOME = Path("npu-matrix")
_PLACEHOLDER = "OWNER/npu-matrix@COMMIT"
_REFERENCE = re.compile(r"([\w.-]+/[\w.-]+)@([\w./+-]+)", re.ASCII)
_GITHUB_URL = re.compile(r"github\.com[:/]([\w.-]+/[\w.-]+?)(\.git)?/?$")
_MATRICES = {"ascend": ("ascend.yaml", "emulated.yaml"), "cpu": ("cpu.yaml",)}
_IGNORED = ("/results/", "/report/")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", type=str.lower, choices=_MATRICES, default="ascend", help="default: ascend"
    )
    parser.add_argument(
        "--harness",
        metavar="OWNER/REPO@COMMIT",
        help="where the workflows find npu-matrix on GitHub (default: where this copy came from)",
    )


def run(arguments: argparse.Namespace) -> int:
    from harness.ci import commits

    reference = arguments.harness or _own_reference()
    if not _REFERENCE.fullmatch(reference):
        raise HarnessError(f"--harness: write OWNER/REPO@COMMIT, not '{reference}'.")
    root = Path(commits.git("rev-parse", "--show-toplevel").strip() or ".")
    if not root.samefile("."):
        raise HarnessError(f"run it in the repository's root, {root}. GitHub looks for workflows only there.")
    folders = _choose_folders()
    created = [file for file, text in _files(folders, arguments.backend, reference) if _create(file, text)]
    if not folders.declared:
        _append(Path(PYPROJECT), _table(folders))
    _ignore_results()

    if reference == _PLACEHOLDER and any(file.suffix == ".yml" for file in created):
        print(f"\nIn the new workflows, replace {_PLACEHOLDER} with where npu-matrix is on GitHub.")
    print(f"\nName your runners in {folders.pools}. To run the cases here:")
    if arguments.backend == "cpu":
        print("  npu-matrix setup-cpu && pytest --backend cpu -m multicard")
        return 0
    release = " --release ." * (commits.project_here() == "vllm-ascend")
    print("  on an NPU host:  pytest -m multicard")
    print(f"  with no NPU:     npu-matrix setup-emulator{release} && pytest --emulate{release} -m multicard")
    return 0


def _own_reference() -> str:
    """Return the repository and commit on GitHub that this copy was installed from, if that is known."""
    from harness.ci.commits import git

    origin = json.loads(distribution("npu-matrix").read_text("direct_url.json") or "{}")
    url, commit = origin.get("url", ""), origin.get("vcs_info", {}).get("commit_id")
    if "dir_info" in origin:
        folder = url.removeprefix("file://")
        url = git("-C", folder, "remote", "get-url", "origin").strip()
        commit = git("-C", folder, "rev-parse", "HEAD").strip()
    if commit and (found := _GITHUB_URL.search(url)):
        return f"{found[1]}@{commit}"
    return _PLACEHOLDER


def _choose_folders() -> Folders:
    """Return the folders in use, or else new ones that keep out of the repository's way."""
    folders = own_folders()
    if folders.declared or folders.matrices.is_dir() or folders.waivers.exists():
        return folders
    if folders.suites.is_dir() or folders.baselines.is_dir():
        return folders
    return Folders(_HOME / "matrices", _HOME / "suites", _HOME / "fixtures")


def _files(folders: Folders, backend: str, reference: str) -> list[tuple[Path, str]]:
    """Return the path and text of each file that a project starts with."""
    from harness.ci import commits, scripts
    from harness.engines.ascend.release import named_release, release_data

    templates = {folders.matrices / name: name for name in _MATRICES[backend]}
    templates[folders.suites / "conftest.py"] = "conftest.py"
    templates[folders.pools] = "pools.yaml"
    for name in ("pr.yml", "nightly.yml"):
        templates[Path(".github/workflows", f"npu-matrix-{name}")] = name
    project = commits.project_here()
    repository, _, revision = reference.partition("@")
    values = {
        "backend": backend,
        "project": project,
        "repository": repository,
        "revision": revision,
        "release": named_release(release_data().assumed).version.base_version,
        # The emulator's vLLM follows these files, so its cache must too.
        "vllm_pins": [name for name in VLLM_PINS if project == "vllm-ascend" and Path(name).is_file()],
    }
    files = [(folders.baselines / ".gitkeep", "")]  # git keeps no empty folder
    for file, name in templates.items():
        files.append((file, scripts.render(f"starter/{name}.j2", **values)))
    return files


def _table(folders: Folders) -> list[str]:
    lines = ["[tool.npu-matrix]"]
    for key in ("matrices", "suites", "fixtures", "pools"):
        lines.append(f'{key} = "{getattr(folders, key)}"')
    return lines


def _create(file: Path, text: str) -> bool:
    """Write a new file. Return False if there is one already."""
    if os.path.lexists(file):
        print(f"kept     {file}")
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    print(f"created  {file}")
    return True


def _ignore_results() -> None:
    file = Path(".gitignore")
    known = file.read_bytes().split() if file.exists() else []
    missing = []
    for pattern in _IGNORED:
        # A folder of that name may be the repository's own.
        if pattern.encode() not in known and not Path(pattern.strip("/")).exists():
            missing.append(pattern)
    if missing:
        _append(file, ["# npu-matrix", *missing])


def _append(file: Path, lines: list[str]) -> None:
    """Add lines at the end of a file, after an empty one, with the line ends that it has."""
    if not file.exists():
        _create(file, "\n".join(lines) + "\n")
        return
    old = file.read_bytes()
    end = "\r\n" if b"\r\n" in old else "\n"
    gap = end if old.endswith(b"\n") else 2 * end
    with file.open("ab") as stream:
        stream.write((gap + end.join(lines) + end).encode())
    print(f"added to {file}")
