import json
import shutil

import pytest

from harness.cli.main import main
from harness.engines.emulated.install import Emulator


@pytest.fixture
def host(standin_host, monkeypatch):
    for name, value in standin_host.env.items():
        monkeypatch.setenv(name, value)
    (standin_host.site,) = standin_host.folder.glob("engine/lib/*/site-packages")
    return standin_host


@pytest.fixture
def doctor(capsys):
    def run(*words):
        exit_code = main(["doctor", "--json", *words])
        found = json.loads(capsys.readouterr().out)
        assert exit_code == bool(found["problems"])
        return found

    return run


def test_a_sound_host(host, doctor, monkeypatch):
    host.set(soc="a3", cards=16, busy=[5], unhealthy=[7])
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5,7")
    found = doctor()
    assert (found["soc"], found["problems"]) == ("a3", [])
    assert [(d["id"], d["used_mb"], d["memory_mb"], d["busy"], d["healthy"]) for d in found["devices"]] == [
        (4, 3000, 65536, False, True),
        (5, 23000, 65536, True, True),
        (7, 3000, 65536, False, False),
    ]
    assert "3 of the 16 devices" in found["notes"][0]
    assert "Device 7 has health Critical" in found["notes"][1] and "-i 3 -c 1" in found["notes"][1]


def test_a_broken_driver_does_not_hide_the_versions(host, capsys):
    host.set(broken=True)
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert "ret is -8005" in text and "Check that the driver is loaded" in text
    assert "2.10.0.post4" in text and "Ready to run" not in text


def test_a_missing_engine_does_not_hide_the_devices(host, doctor):
    shutil.rmtree(host.site / "vllm_ascend")
    found = doctor()
    assert (len(found["devices"]), found["max_sleep_level"]) == (8, None)
    (problem,) = found["problems"]
    assert "vllm-ascend is not installed" in problem and "--engine-python" in problem


def test_versions_that_do_not_belong_together(host, doctor):
    (host.site / "vllm-0.23.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.22.1+empty\n")
    (host.site / "torch/__init__.py").write_text("raise ImportError('libhccl.so: cannot open')")
    (host.folder / "cann/aarch64-linux/ascend_toolkit_install.info").write_text("version=8.5.0\n")
    found = doctor()
    mismatch, unloadable = found["problems"]
    assert mismatch == "vllm 0.22.1+empty does not go with vllm-ascend 0.23.0.post1. Install vllm==0.23.0."
    assert "libhccl.so" in unloadable and "set_env.sh" in unloadable
    assert found["notes"] == ["vllm-ascend 0.23.0.post1 is built for CANN 9.1.0, not 8.5.0."]


@pytest.mark.parametrize(
    ("release", "level"), [("0.9.1", 1), ("0.10.2rc1", 1), ("0.11.0rc0", 2), ("0.18.0", 2)]
)
def test_max_sleep_level(doctor, release, level):
    assert doctor("--release", release)["max_sleep_level"] == level


def test_the_graph_modes_of_a_release(doctor):
    graphs = doctor("--release", "0.23.0")["graphs"]
    assert "acl_both" in graphs and "ge" not in graphs


def test_a_cpu_host_with_no_engine(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path))
    found = doctor("--backend", "cpu")
    assert (found["soc"], found["max_sleep_level"]) == (None, 0) and found["devices"]
    assert "npu-matrix setup-cpu" in found["problems"][0]


def test_a_release_that_crashes_on_prompt_logprobs_is_a_problem(host, doctor):
    assert "crashes on a request for prompt logprobs" in doctor("--release", "0.12.0rc1")["problems"][0]


NO_NNAL = """
def _register_atb_extensions():
    raise OSError("Please check that the nnal package is installed") from OSError("libatb.so: cannot open")
"""


def test_missing_nnal_is_a_problem_unless_the_build_does_not_use_it(host, doctor):
    (host.site / "torch_npu/op_plugin/atb/_atb_ops.py").write_text(NO_NNAL)
    (problem,) = doctor()["problems"]
    assert "libatb.so" in problem and "nnal/atb/set_env.sh" in problem
    (host.site / "vllm_ascend/_build_info.py").write_text("__device_type__ = 'A5'")
    assert doctor()["problems"] == []


def test_folders_that_cannot_be_written_are_problems(host, doctor, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setenv("NPU_MATRIX_LOCKS", str(tmp_path / "file/locks"))
    cache, locks = doctor()["problems"]
    assert "cannot be written" in cache and "Set NPU_MATRIX_CACHE" in cache
    assert "Set NPU_MATRIX_LOCKS" in locks


def test_the_emulated_device_needs_no_driver(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path))
    found = doctor("--emulate", "--release=0.11.0")
    assert (found["soc"], len(found["devices"])) == ("emulated", 8)
    assert "not an NPU" in found["notes"][0]
    assert found["problems"] == [
        "The emulator is not installed. Run: npu-matrix setup-emulator --release 0.11.0"
    ]


def test_the_emulator_is_described_by_its_own_installation(host, doctor, monkeypatch):
    host.set(broken=True)
    monkeypatch.setattr(Emulator, "is_installed", lambda _: True)
    monkeypatch.setattr(Emulator, "python", lambda _: host.engine_python)
    found = doctor("--emulate")
    assert (found["python"], found["problems"]) == (str(host.engine_python), [])
    assert found["versions"]["vllm"].startswith("0.23.0") and "cann" not in found["versions"]
    assert "acl_both" in found["graphs"]
