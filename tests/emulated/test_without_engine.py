"""What `--emulate` and `setup-emulator` decide before any engine starts."""

import json
import textwrap

import pytest

from harness.cli.main import main

SETUP = """
    from setuptools import setup
    setup(name="vllm_ascend", entry_points={"vllm.platform_plugins": ["ascend = vllm_ascend:register"]})
"""


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NPU_MATRIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "tree/vllm_ascend").mkdir(parents=True)
    (tmp_path / "tree/vllm_ascend/platform.py").touch()
    (tmp_path / "tree/setup.py").write_text(textwrap.dedent(SETUP))
    return tmp_path / "tree"


def planned(capsys, *options):
    assert main(["plan", "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)["cases"]


def test_the_pr_tier_crosses_every_axis_on_several_cards(capsys):
    cases = planned(capsys, "--emulate")
    assert len(cases) >= 6 and all(case["cards"] > 1 for case in cases)
    words = {word for case in cases for word in case["id"].split("-")}
    layouts = {"tp2", "pp2", "dp2", "tp2_ep", "dp2_tp2_ep", "serve", "external"}
    assert layouts | {"eager", "acl", "acl_decode", "sleep1", "sleep2", "nz1", "nz2", "refused"} <= words


@pytest.mark.parametrize("tier", ["pr", "nightly"])
def test_the_emulated_device_and_a_real_chip_share_no_case(capsys, tier):
    emulated = {case["id"] for case in planned(capsys, "--emulate", "--tier", tier)}
    real = {case["id"] for case in planned(capsys, "--backend", "ascend", "--tier", tier)}
    assert emulated and all(case.startswith("tiny_") for case in emulated)
    assert real and not any(case.startswith("tiny_") for case in real)


def test_a_plan_says_that_it_is_not_for_an_npu(capsys):
    assert main(["plan", "--emulate"]) == 0
    assert "emulated (not an NPU)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--backend", "cpu"], "Leave out --backend cpu"),
        (["--soc", "a3"], "The emulated device is an A2"),
        (["--engine-python", "/usr/bin/python3"], "Leave out --engine-python"),
        (["--release", "0.9.1"], "too old"),
        (["--release", "."], "not a checkout of vllm-ascend"),
    ],
)
def test_options_that_contradict_it_are_refused(capsys, options, words):
    assert main(["plan", "--emulate", *options]) == 2
    assert words in capsys.readouterr().err


def test_without_an_installation_the_remedy_names_the_release(capsys):
    assert main(["narrow", "tiny_qwen-tp2-eager-sleep0-nz0-serve", "--emulate", "--release", "0.11.0"]) == 2
    assert "Run: npu-matrix setup-emulator --release 0.11.0" in capsys.readouterr().err


def test_a_checkout_that_names_no_vllm_is_refused(capsys, checkout):
    assert main(["setup-emulator", "--release", str(checkout)]) == 2
    assert "Cannot tell which vLLM" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".github/vllm-release-tag.commit", "\ufeffv0.27.1\r\n"),
        ("Dockerfile", "FROM x\nARG VLLM_TAG=v0.27.1\n"),
    ],
)
def test_a_checkout_gets_its_own_vllm_and_an_interrupted_setup_does_not_count(
    capsys, monkeypatch, checkout, file, text
):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    (checkout / file).parent.mkdir(exist_ok=True)
    (checkout / file).write_text(text, encoding="utf-8")
    monkeypatch.setattr("subprocess.run", interrupt)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: type("Usage", (), {"free": 10**12}))
    assert main(["setup-emulator", "--release", str(checkout)]) == 130
    assert "emulator-vllm-0.27.1" in capsys.readouterr().err
    assert (
        main(["narrow", "tiny_qwen-tp2-eager-sleep0-nz0-serve", "--emulate", "--release", str(checkout)]) == 2
    )
    assert "The emulator is not installed" in capsys.readouterr().err
