"""Finding the engine, its release and its models. The engine here is this interpreter, with a few files."""

import sys
from pathlib import Path

import pytest

from harness.engines.detect import ascend_is_present, open_engine
from harness.errors import HarnessError
from harness.platforms.platform import Options

# What tells 0.27 to 0.30 apart from the releases around them.
RECENT_TREE = {
    "vllm/__init__.py": "",
    "vllm/engine/arg_utils.py": '"--nnodes"',
    "vllm-0.28.0+empty.dist-info/METADATA": "Name: vllm\nVersion: 0.28.0+empty",
    "vllm_ascend/__init__.py": "",
    "vllm_ascend/platform.py": "",
    "vllm_ascend/ascend_config.py": "weight_nz_mode",
    "vllm_ascend/worker/worker.py": "def reload_weights(self): self._sleep_saved_buffers",
    "vllm_ascend-0.dist-info/METADATA": "Name: vllm_ascend\nVersion: 0.19.1rc2.dev1637+g182b75ea8",
}

MODELSCOPE = """
import pathlib
ROOT = pathlib.Path(__file__).parent.parent / "hub"
def snapshot_download(name, local_files_only=False):
    if not local_files_only:
        (ROOT / name).mkdir(parents=True)
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            (ROOT / name / file).touch()
    return str((ROOT / name).resolve(strict=True))
"""


def with_modelscope(size):
    return {
        "modelscope/__init__.py": MODELSCOPE,
        "modelscope/utils/file_utils.py": "from modelscope import ROOT\nget_model_cache_root = ROOT.__str__",
        "modelscope/hub/api.py": "class HubApi:\n"
        f"    def get_model_files(self, name, recursive): return [dict(Path='weights', Size={size})]",
    }


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def install(files):
        for name, text in {**RECENT_TREE, **files, "bin/python": ""}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        python = tmp_path / "bin" / "python"
        python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" -S "$@"\n')
        python.chmod(0o755)
        return python

    return install


def test_a_development_build_is_told_by_its_code(engine):
    described = open_engine(Options("ascend", engine_python=engine({}), soc="a2")).describe()
    assert described["vllm-ascend"] == "0.19.1rc2.dev1637+g182b75ea8 (like 0.28.0rc1)"


def test_an_engine_behind_vllm_with_no_driver_is_an_error(engine, tmp_path):
    python = engine({})
    assert not ascend_is_present(Options())
    python.with_name("vllm").write_text(f"#!{python}\n")
    python.with_name("vllm").chmod(0o755)
    assert ascend_is_present(Options())
    with pytest.raises(HarnessError, match="npu-smi"):
        open_engine(Options("ascend"))


def test_a_plan_says_what_it_assumed_and_a_run_assumes_nothing(engine):
    described = open_engine(Options("ascend", planning_only=True)).describe()
    assert described == {"vllm-ascend": "0.23.0.post1 (assumed)", "soc": "a2 (assumed)"}
    with pytest.raises(HarnessError, match="vllm-ascend is not installed"):
        open_engine(Options("ascend", soc="a2"))


@pytest.mark.parametrize(
    ("release", "words"),
    [
        ("0.9.1", "0.9.1 is too old"),
        ("newest", "neither a version"),
        (str(Path(__file__).parent), "not a checkout"),
    ],
    ids=["old", "word", "folder"],
)
def test_a_release_that_cannot_be_used_is_refused_by_name(release, words):
    with pytest.raises(HarnessError, match=words):
        open_engine(Options("ascend", release=release, soc="a2"))


def test_missing_cann_is_found_before_any_launch(engine):
    python = engine({"torch.py": "", "torch_npu.py": "raise ImportError('libhccl.so: cannot open')"})
    with pytest.raises(HarnessError, match=r"libhccl\.so: cannot open\n.*set_env\.sh"):
        open_engine(Options("ascend", engine_python=python, soc="a2")).prepare(print)


@pytest.fixture
def case(plan):
    more = "models: {mine: {source: owner/model}}\nenv: {VLLM_USE_MODELSCOPE: True}"
    return plan("model: mine", more=more)[1].cases[0]


def test_a_modelscope_download_shows_its_size_and_happens_once(engine, case, tmp_path):
    options, shown = Options(engine_python=engine(with_modelscope(2e7)), soc="a2"), []
    for _ in range(2):
        assert open_engine(options).fetch_model(case, shown.append) == tmp_path / "hub/owner/model"
    assert shown == [f"downloading owner/model (0.02 GB) from ModelScope to {tmp_path / 'hub'}"]


def test_a_download_too_large_for_the_disk_never_starts(engine, case, tmp_path):
    engine = open_engine(Options("ascend", engine_python=engine(with_modelscope(10**16)), soc="a2"))
    with pytest.raises(HarnessError, match="GB free"):
        engine.fetch_model(case, print)
    assert not (tmp_path / "hub/owner").exists()
