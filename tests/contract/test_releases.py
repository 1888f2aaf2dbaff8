"""releases.yaml and the catalog, against what each release published."""

import re

import pytest
import yaml

from harness.engines.ascend.release import release_data, release_of_tree
from harness.files import SHIPPED
from harness.matrix.catalog import read_catalog
from harness.platforms.npu_smi import Device

pytestmark = pytest.mark.contract


def test_its_code_has_the_traits_of_its_version(published):
    found = release_of_tree(published.ascend / "vllm_ascend", str(published.release), published.vllm / "vllm")
    assert found.features == published.release.features


@pytest.mark.parametrize("reported", ["0.0.0", "0.11.1.dev1637+g182b75ea8"])
def test_a_development_build_is_recognised_whatever_it_reports(published, reported):
    vllm_version = published.release.stack["vllm"] + "+empty"
    found = release_of_tree(published.ascend / "vllm_ascend", reported, published.vllm / "vllm", vllm_version)
    assert (found.version, found.features) == (published.release.version, published.release.features)


def test_its_stack_is_the_one_it_pins(published):
    stack = published.release.stack
    pins = dict(
        re.findall(r"^(torch|torch-npu)==([^+\s]+)", published.text("requirements.txt"), re.MULTILINE)
    )
    assert pins == {"torch": stack["torch"], "torch-npu": stack["torch_npu"]}
    dockerfile = published.text("Dockerfile")
    assert f"VLLM_TAG=v{stack['vllm']}\n" in dockerfile
    assert re.search(rf"""cann(:|_version="){re.escape(stack["cann"])}""", dockerfile, re.IGNORECASE)


def test_ge_has_the_listed_models(published):
    registered = re.findall(r'"(\w+)ForCausalLM"', published.text("vllm_ascend/torchair/utils.py"))
    listed = {name.replace("_", "") for name in release_data().ge_model_types} - {"kimik2"}  # a DeepseekV3
    assert {name.lower() for name in registered} == (listed if published.release.has("ge") else set())


def test_published_scores_are_quoted_exactly(published):
    for model in (entry.parsed for entry in read_catalog(SHIPPED / "matrices" / "models.yaml")):
        for task in model.tasks:
            quoted = task.published and re.match(r"vllm-ascend (\S+), (\S+)", task.published.source)
            if quoted and quoted[1] == published.release.version.base_version:
                config = yaml.safe_load(published.text(quoted[2]))
                metrics = next(entry["metrics"] for entry in config["tasks"] if entry["name"] == task.name)
                assert config["model_name"] == model.source
                assert {metric["name"]: metric["value"] for metric in metrics} == task.published.scores


def test_each_chip_that_it_names_is_recognised(published):
    lists = published.text("setup.py") + published.text("vllm_ascend/device/hardware.py")
    for name, family in re.findall(r'"(ascend[39]\d\d[\w-]+)": (?:"|AscendDeviceType\.)_?(\w+)', lists):
        expected = {"910B": "a2", "910_93": "a3", "910_95": "a5"}.get(family, family.lower())
        assert Device(None, (0, 0), name, "OK").soc == expected, name
