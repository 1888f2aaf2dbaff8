"""The reference from transformers: its policy with a fake interpreter, and its figures with a real one."""

import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from harness.engines.cpu.install import installed_python
from harness.engines.launch import Launch
from harness.files import ENGINE_PATH
from harness.models.generated import generated_model
from harness.references import choice, resources
from harness.references import transformers as host
from harness.references.choice import References
from harness.references.data import Reference
from harness.testing import make_case

GIB = 2**30
REFERENCE = Reference(format=1, source="transformers", noise=0, tokens=[1, 2], logprobs={1: -1}, samples=[])


class Machine:
    """Its interpreter notes each start, and fails while a file `broken` exists."""

    def __init__(self, folder):
        self.folder = folder
        self.weights, self.site = folder / "weights", folder / "site"
        for path in (self.weights, self.site / "transformers", self.site / "torch"):
            path.mkdir(parents=True)
        python = folder / "python"
        python.write_text(
            f'#!/bin/sh\necho "$OMP_NUM_THREADS" >> {folder}/starts\n'
            f'if [ -e {folder}/broken ]; then echo "ImportError: no tiktoken" >&2; exit 1; fi\n'
            f"echo '{REFERENCE.model_dump_json()}' > $3\n"
        )
        python.chmod(0o755)
        self.engine = SimpleNamespace(
            python=python,
            platform=SimpleNamespace(emulated=False),
            launch=lambda case, site: Launch(("vllm", "serve"), {}),
            fetch_model=lambda case, progress: self.weights,
        )
        self.runs = 0

    def run(self):
        """Return the choice of a new run, in which a worker chooses what the controller has prepared."""
        host._find_build.cache_clear()
        self.runs += 1
        arguments = (
            SimpleNamespace(engine=self.engine),
            self.folder,
            self.folder / f"run{self.runs}",
        )
        References(*arguments).prepare(make_case())
        return References(*arguments).choose(make_case(), deployment=None, starter=None)

    @property
    def starts(self):
        return (self.folder / "starts").read_text().split()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        host, "find_packages", lambda _, *names: {name: machine.site / name for name in names}
    )
    monkeypatch.setattr(choice, "choose_other_case", lambda planner, case: None)
    return machine


def test_it_uses_every_core_whatever_the_image_sets(machine, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(host, "usable_cores", lambda: 24)
    assert machine.run().independent
    assert machine.starts == ["24"]


def test_it_is_computed_again_only_when_transformers_or_our_script_changes(machine, monkeypatch):
    machine.run()
    (machine.weights / ".mdl").write_text("ModelScope looked it up again")
    machine.run()
    assert len(machine.starts) == 1
    (machine.site / "transformers/modeling.py").write_text("edited in place")
    machine.run()
    monkeypatch.setattr(host, "_SCRIPT", machine.engine.python)
    machine.run()
    assert len(machine.starts) == 3


def test_a_failure_is_reported_and_remembered_until_a_package_is_installed(machine):
    (machine.folder / "broken").touch()
    for _ in range(2):
        assert 'it failed with "ImportError: no tiktoken"' in machine.run().lost
    assert len(machine.starts) == 1
    (machine.folder / "broken").unlink()
    (machine.site / "tiktoken-1.0.dist-info").mkdir()
    assert machine.run().reference == REFERENCE


def test_a_quantized_checkpoint_never_wanted_one(machine):
    (machine.weights / "config.json").write_text('{"quantization_config": {"bits": 8}}')
    found = machine.run()
    assert not found.lost and "a quantized checkpoint" in found.problem


def test_a_cache_that_cannot_be_written_costs_no_reference(machine):
    (machine.folder / "cache").write_text("a file, in which not even root can make a folder")
    assert machine.run().reference == REFERENCE


CGROUPS = {
    "2": {
        "membership": "0::/pod/job",
        "pod/job/memory.max": "max",
        "pod/memory.max": GIB,
        "pod/memory.current": GIB,
        "pod/memory.stat": f"anon {GIB // 2}\ninactive_file {GIB // 2}",
        "pod/cpu.max": "50000 100000",
    },
    "1": {
        "membership": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
        "memory/memory.limit_in_bytes": GIB,
        "memory/memory.usage_in_bytes": GIB // 2,
        "cpu,cpuacct/cpu.cfs_quota_us": 100000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_a_containers_limits_count(machine, monkeypatch, version):
    root = machine.folder / "cgroup"
    for name, text in CGROUPS[version].items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_CGROUPS", root)
    monkeypatch.setattr(resources, "_MEMBERSHIP", root / "membership")
    assert (resources.usable_cores(), resources.free_memory()) == (1, GIB // 2)
    with (machine.weights / "model.safetensors").open("wb") as file:
        file.truncate(GIB // 4)
    assert "over half of the free memory" in machine.run().lost


# Takes YaRN's scale out of the softmax, as transformers 4.57 and 5.5 do.
WITH_AN_OLDER_TRANSFORMERS = """
import json, sys, torch
from transformers.models.deepseek_v2 import modeling_deepseek_v2
from npu_matrix_engine import host_reference

def score(path, trusted):
    request = dict(format=1, model_path=path, trust_remote_code=trusted, dtype="float32", length=64)
    request.update(document="a b c " * 32, positions=list(range(1, 64)), openings=["a"], sample_tokens=1)
    try:
        return host_reference.compute(request)["logprobs"]
    except SystemExit as refusal:
        return str(refusal)

torch.set_grad_enabled(False)
correct, host_reference._correct_deepseek_v2 = host_reference._correct_deepseek_v2, lambda model: None
scores = {"stock": score(sys.argv[1], False)}
modeling_deepseek_v2.yarn_apply_mscale = lambda parameters, scaling: scaling
scores["uncorrected"] = score(sys.argv[1], False)
host_reference._correct_deepseek_v2 = correct
scores.update(older=score(sys.argv[1], False), remote=score(sys.argv[2], True))
scores["routing"] = score(sys.argv[3], False)
print(json.dumps(scores))
"""


@pytest.mark.engine
def test_deepseek_gets_its_true_reference_or_none(tmp_path):
    model = generated_model("deepseek_v2", installed_python(), print)
    edits = {
        "remote": {"auto_map": {"AutoConfig": "old.Config", "AutoModelForCausalLM": "old.Model"}},
        "routing": {"norm_topk_prob": True},
    }
    for name, edit in edits.items():
        config = shutil.copytree(model, tmp_path / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    (tmp_path / "remote/old.py").write_text("from transformers.utils import something_removed\n")

    folders = [model, tmp_path / "remote", tmp_path / "routing"]
    env = {**os.environ, "PYTHONPATH": str(ENGINE_PATH), "HF_MODULES_CACHE": str(tmp_path)}
    output = subprocess.check_output(
        [installed_python(), "-c", WITH_AN_OLDER_TRANSFORMERS, *folders], env=env
    )
    scores = json.loads(output.splitlines()[-1])
    assert scores["uncorrected"] != pytest.approx(scores["stock"], abs=0.01)
    assert scores["older"] == pytest.approx(scores["stock"], abs=1e-4)
    assert scores["remote"] == pytest.approx(scores["stock"], abs=1e-4)
    assert "ignores norm_topk_prob" in scores["routing"]
