"""The scanner against real source, with witnesses that share none of its code."""

import json
import re
import subprocess

import pytest
from packaging.version import Version
from yaml import ScalarToken
from yaml import scan as scan_yaml

from harness.documents import Document
from harness.engines.ascend.release import named_release
from harness.engines.cpu.install import installed_python
from harness.lint.settings.ascend import lint_ascend
from harness.lint.settings.linter import lint_vllm
from harness.lint.settings.scan import scan
from harness.lint.settings.snapshots import shipped
from harness.matrix.case import Layer
from harness.matrix.settings import Limited
from tests.contract.sources import RELEASES, source_of


def layer(**settings):
    return Layer(Limited(**settings), Document(None, None, {(): 1}), ())


@pytest.fixture(scope="module")
def upstream_layers(samples):
    """Every variable, option and additional_config in vllm-ascend's own case files."""
    layers = []
    for file in (samples / "vllm-ascend").rglob("*.yaml"):
        found = [token.value for token in scan_yaml(file.read_text()) if isinstance(token, ScalarToken)]
        text = " ".join(found)
        env = dict.fromkeys((word for word in found if re.fullmatch(r"[A-Z][A-Z0-9_-]+", word)), "1")
        options = {option.replace("_", "-") for option in re.findall(r"(?<!\S)--([a-z][\w-]+)", text)}
        layers.append(layer(env=env, serve=dict.fromkeys(options, 1)))
        for option in re.finditer(r"--additional[-_]config\W*?(?=\{)", text):
            layers.append(layer(additional_config=json.JSONDecoder().raw_decode(text, option.end())[0]))
    return layers


def flagged(layers, release):
    return {
        finding.key
        for found in lint_ascend(layers, Version(release), None, None).values()
        for finding in found
    }


def test_what_is_dead_in_upstreams_own_cases(upstream_layers):
    """None of these variables occurs in the release's source, and each key is gone or belongs in a block."""
    assert flagged(upstream_layers, "0.23.0.post1") == {
        *("VLLM-ASCEND_BALANCE_SCHEDULING", "VLLM-ASCEND_ENABLE_NZ", "VLLM_ASCEND_ENABLE_DENSE_OPTIMIZE"),
        *("VLLM_ASCEND_ENABLE_PREFETCH_MLP", "VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE", "VLLM_RPC_TIMEOUT"),
        *("VLLM_NIXL_ABORT_REQUEST_TIMEOUT", "VLLM_TORCH_PROFILER_DIR", "VLLM_TORCH_PROFILER_WITH_STACK"),
        *("VLLM_USE_V1", "ascend_scheduler_config", "enable_multistream_moe", "enable_weight_nz_layout"),
        *("algorithm_execution_interval", "dynamic_eplb", "expert_heat_collection_interval"),
        *("enable_npugraph_ex", "enable_prefill_optimizations", "enable_static_kernel", "fuse_muls_add"),
    }


@pytest.mark.contract
@pytest.mark.parametrize("release", RELEASES)
def test_the_snapshot_is_what_the_scanner_finds(release):
    vllm = named_release(release).stack["vllm"]
    assert shipped().known("vllm_ascend", release) == scan(source_of("vllm-ascend", release) / "vllm_ascend")
    assert shipped().known("vllm", release) == scan(source_of("vllm", vllm) / "vllm")


@pytest.mark.contract
@pytest.mark.parametrize("release", RELEASES)
def test_no_documented_key_is_flagged_that_the_code_takes_at_the_top_level(release):
    """The guide alone will not do: it lists keys that have been moved or removed."""
    source = source_of("vllm-ascend", release)
    guide = (source / "docs/source/user_guide/configuration/additional_config.md").read_text()
    code = (source / "vllm_ascend/ascend_config.py").read_text()
    root_class = re.split(r"^class ", code.partition("class AscendConfig")[2], flags=re.MULTILINE)[0]
    taken = re.findall(r'additional_config(?:\.get\(|,)\s*"(\w+)"', code)
    taken += re.findall(r"^    (\w+): .* = ", root_class, re.MULTILINE)
    live = set(taken) & set(re.findall(r"^\| *`(\w+)`", guide, re.MULTILINE))
    assert len(live) > 10
    assert flagged([layer(additional_config=dict.fromkeys(live, 1))], release) == set()


ASK_VLLM = """
import argparse, json, vllm.envs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
options = [name[2:] for name in parser._option_string_actions if name.startswith("--") and name != "--help"]
print(json.dumps([options, list(vllm.envs.environment_variables)]))
"""


@pytest.mark.engine
def test_all_that_the_real_vllm_takes_passes():
    python = installed_python()
    said = subprocess.run([python, "-c", ASK_VLLM], capture_output=True, text=True, check=True, timeout=300)
    options, variables = json.loads(said.stdout.splitlines()[-1])
    assert len(options) > 200 and len(variables) > 200
    serve = dict.fromkeys([*(option.replace("_", "-") for option in options), "not-an-option"], 1)
    (found,) = lint_vllm(
        [layer(serve=serve, env=dict.fromkeys([*variables, "VLLM_NOPE"], "1"))], python
    ).values()
    assert {finding.key for finding in found} == {"not-an-option", "VLLM_NOPE"}
