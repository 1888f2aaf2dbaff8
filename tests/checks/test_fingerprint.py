import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.engines.detect import open_engine
from harness.engines.fingerprint import describe_code
from harness.interpreter import find_packages
from harness.platforms.platform import Options


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path / "cache"))
    for name in ("vllm/__pycache__", "vllm_ascend", "torch-2.10.0.dist-info"):
        (tmp_path / "site" / name).mkdir(parents=True)
    (tmp_path / "site/vllm/__init__.py").write_text("a")
    (tmp_path / "site/vllm_ascend/kernels.so").write_bytes(bytes(2 << 20))
    return tmp_path / "site"


def describe(site):
    return describe_code({name: site / name for name in ("vllm", "vllm_ascend", "torch")})


def test_each_change_of_code_gives_a_new_fingerprint(site):
    seen = [describe(site)]
    (site / "vllm/__init__.py").write_text("b")
    seen.append(describe(site))
    kernels = site / "vllm_ascend/kernels.so"
    before = kernels.stat()
    while kernels.stat().st_ctime_ns == before.st_ctime_ns:
        kernels.write_bytes(b"1" * before.st_size)
    os.utime(kernels, ns=(before.st_atime_ns, before.st_mtime_ns))
    seen.append(describe(site))
    (site / "torch-2.10.0.dist-info").rename(site / "torch-2.11.0.dist-info")
    seen.append(describe(site))
    assert len({one["fingerprint"] for one in seen}) == 4


def test_a_copy_has_the_same_fingerprint_even_with_no_cache_to_write(site, tmp_path, monkeypatch):
    before = describe(site)
    copy = shutil.copytree(site, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "vllm/__pycache__/a.pyc").write_text("compiled")
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(site / "vllm/__init__.py"))
    assert describe(copy) == before


def test_a_checkout_gives_its_commit_and_an_enclosing_project_does_not(site):
    git = ["git", "-C", site, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "a"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)
    assert describe(site)["vllm-ascend commit"] == commit[:12]
    assert list(describe(site / "environment")) == ["fingerprint"]


def test_packages_are_found_where_the_interpreter_would_import_them(site):
    found = find_packages(Path(sys.executable), "vllm", "absent", env={"PYTHONPATH": str(site)})
    assert found == {"vllm": site / "vllm"}


def test_a_run_has_a_fingerprint_and_a_plan_spends_no_time_on_one(standin_host):
    engine = {"engine_python": standin_host.engine_python, "soc": "a2"}
    assert "fingerprint" in open_engine(Options("ascend", **engine)).describe()
    assert "fingerprint" not in open_engine(Options("ascend", **engine, planning_only=True)).describe()
