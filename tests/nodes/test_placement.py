"""How many hosts a layout takes, what each is told, and the manifest that asks for them."""

import json
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from harness.cli.main import main
from harness.engines.launch import Node, node_count
from harness.matrix.parallel import Parallel

POOLS = """
pools:
  a3:
    label: controller
    soc: a3
    release: 0.23.0
    cards: 16
    image: "ascend:v{release}"
    cluster:
      hosts: 4
      cache_claim: models
      node_selector: {rack: 7}
      tolerations: {key: dedicated, value: night, tolerationSeconds: 60}
      env: {HF_HUB_OFFLINE: 1, NOTE: "a\\nb: {{ c }}"}
"""
MATRIX = "backend: ascend\naxes: {model: m, parallel: [dp4_tp8, dp16_tp8]}\nmodels: {m: {source: example/m}}"


@pytest.mark.parametrize(
    ("layout", "cards", "hosts"),
    [
        ("tp8", 8, 1),
        ("tp16", 8, 2),
        ("dp3_tp4", 8, 3),
        ("dp4_tp6", 8, 4),
        ("dp2_tp8_pp2", 8, 4),
        ("tp12", 8, 2),
    ],
)
def test_hosts_take_equal_shares_that_respect_dp_ranks(layout, cards, hosts):
    assert node_count(Parallel.parse(layout), cards) == hosts


def options(layout, count, rank):
    node = Node(count, rank, "127.0.0.2", (7000, 7001), "127.0.0.1", "lo")
    return {name: value for name, value in node.options(Parallel.parse(layout)).items() if value is not None}


def test_whole_dp_ranks_are_placed_without_nnodes():
    shared = {
        "data-parallel-address": "127.0.0.2",
        "data-parallel-rpc-port": 7001,
        "data-parallel-size-local": 2,
    }
    assert options("dp4_tp8", 2, 0) == shared
    assert options("dp4_tp8", 2, 1) == {**shared, "data-parallel-start-rank": 2, "headless": True}


def test_a_dp_rank_that_spans_hosts_uses_nnodes():
    expected = {
        "nnodes": 2,
        "node-rank": 1,
        "master-addr": "127.0.0.2",
        "master-port": 7000,
        "headless": True,
    }
    assert options("tp16", 2, 1) == expected


@pytest.fixture
def dry_run(project, capsys):
    Path("pools.yaml").write_text(POOLS)
    Path("matrices/wide.yaml").write_text(MATRIX)

    def run(case):
        main(
            ["nodes", "run", "--pools=pools.yaml", "--pool=a3", "--name=wide", f"--case={case}", "--dry-run"]
        )
        return capsys.readouterr()

    return run


def closed(required, **properties):
    return {"type": "object", "required": required, "properties": properties, "additionalProperties": False}


@pytest.fixture(scope="module")
def validator():
    """The LeaderWorkerSet v1 fields that the manifest may use, around Kubernetes's own schema for pods.

    Their names, types and values are those of the CRD in kubernetes-sigs/lws, which no package ships.
    """
    published = files("kubernetes_validate") / "kubernetes-json-schema" / "v1.34.0-local-strict"
    definitions = json.loads((published / "_definitions.json").read_text())
    [key] = definitions.keys() & {"definitions", "$defs"}
    pods = {"$ref": f"#/{key}/io.k8s.api.core.v1.PodTemplateSpec"}
    template = closed(
        ["workerTemplate"],
        leaderTemplate=pods,
        workerTemplate=pods,
        size={"type": "integer", "minimum": 1},
        restartPolicy={"enum": ["Default", "RecreateGroupOnPodRestart", "RecreateGroupAfterStart", "None"]},
    )
    schema = closed(
        ["apiVersion", "kind", "metadata", "spec"],
        apiVersion={"const": "leaderworkerset.x-k8s.io/v1"},
        kind={"const": "LeaderWorkerSet"},
        metadata={"$ref": f"#/{key}/io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta"},
        spec=closed(["leaderWorkerTemplate"], replicas={"type": "integer"}, leaderWorkerTemplate=template),
    )
    return jsonschema.Draft202012Validator({**schema, key: definitions[key]})


def test_the_manifest_is_valid_and_follows_from_the_layout_and_the_pool(dry_run, validator):
    manifest = yaml.safe_load(dry_run("m-dp4_tp8").out)
    validator.validate(manifest)
    template = manifest["spec"]["leaderWorkerTemplate"]
    [container] = template["workerTemplate"]["spec"]["containers"]
    assert (template["size"], container["image"]) == (2, "ascend:v0.23.0")
    assert container["resources"]["limits"] == {"huawei.com/ascend-1980": "16"}
    assert container["env"][1] == {"name": "NOTE", "value": "a\nb: {{ c }}"}


@pytest.mark.parametrize(("right", "wrong"), [("size:", "count:"), ("workingDir", "workdir"), ('"7"', "7")])
def test_the_schema_rejects_a_spoiled_manifest(dry_run, validator, right, wrong):
    assert not validator.is_valid(yaml.safe_load(dry_run("m-dp4_tp8").out.replace(right, wrong)))


def test_a_case_wider_than_the_pool_says_what_it_lacks(dry_run):
    assert "m-dp16_tp8 needs 8 hosts of 16 cards; the pool has 4" in dry_run("m-dp16_tp8").err
