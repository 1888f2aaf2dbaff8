import json
from dataclasses import replace
from pathlib import Path

import pytest

from harness.engines.launch import LaunchContext, Node
from harness.errors import HarnessError
from harness.platforms import npu_smi
from harness.platforms.platform import Card


@pytest.fixture
def launch(plan):
    def make(axes, site=None, **options):
        engine, planned = plan(f"model: qwen3-30b-a3b, {axes}", **options)
        [case] = planned.cases
        return engine.launch(case, replace(LaunchContext.example(case), **site or {}))

    return make


def config(launch):
    return json.loads(launch.argv[launch.argv.index("--additional-config") + 1])


@pytest.mark.parametrize(
    ("release", "variable", "key"), [("0.18.0", "2", None), ("0.23.0", "2", 2), ("0.27.1rc1", None, 2)]
)
def test_nz_is_set_where_the_release_reads_it(launch, release, variable, key):
    made = launch("parallel: tp2, nz: 2", release=release)
    assert (made.env.get("VLLM_ASCEND_ENABLE_NZ"), config(made).get("weight_nz_mode")) == (variable, key)


def test_ge_keeps_the_matrix_s_own_torchair_settings(launch):
    more = "additional_config: {torchair_graph_config: {enable_kv_nz: true}}"
    made = launch("parallel: tp2, graph: ge", release="0.11.0", more=more)
    assert config(made)["torchair_graph_config"] == {"enabled": True, "enable_kv_nz": True}
    assert "--enforce-eager" not in made.argv


def test_servers_on_other_cards_share_no_ports(launch):
    first, second = (launch("parallel: tp2", {"cards": cards}).env for cards in ((1, 0), (2, 3)))
    assert first["ASCEND_RT_VISIBLE_DEVICES"] == "0,1"
    assert first["HCCL_HOST_SOCKET_PORT_RANGE"] == "61000-61099"
    assert second["HCCL_HOST_SOCKET_PORT_RANGE"] == "61200-61299"


def on_host(monkeypatch, *boards):
    """A container with these boards, each given as (number on the host, MB)."""
    cards = [Card(index, f"npu{board}", mb, healthy=mb > 0) for index, (board, mb) in enumerate(boards)]
    devices = [
        npu_smi.Device(card, (board, 0), "910B3", "OK")
        for card, (board, _) in zip(cards, boards, strict=True)
    ]
    monkeypatch.setattr(npu_smi, "read_devices", lambda: devices)


def test_containers_with_other_devices_share_no_ports(launch, monkeypatch):
    ports = set()
    for first in (0, 2):
        on_host(monkeypatch, (first, 65536), (first + 1, 65536))
        ports.add(launch("parallel: tp2").env["HCCL_IF_BASE_PORT"])
    assert len(ports) == 2


def test_models_must_fit_the_healthy_cards_alone(plan, monkeypatch):
    on_host(monkeypatch, (0, 32768), (1, 0), (2, 32768))
    _, planned = plan("model: [qwen3-8b, qwen3-30b-a3b], parallel: tp2")
    assert [case.model_name for case in planned.cases] == ["qwen3-8b"]


def test_what_would_defeat_an_axis_is_not_inherited(launch):
    made = launch("parallel: tp2, graph: acl, sleep: 1")
    assert {"PYTORCH_NPU_ALLOC_CONF", "VLLM_BATCH_INVARIANT", "ASCEND_LAUNCH_BLOCKING"} <= set(made.unset)
    assert (made.env["VLLM_LOGGING_LEVEL"], made.env["VLLM_ASCEND_ENABLE_NZ"]) == ("INFO", "0")


def test_only_sleep_takes_expandable_segments_from_a_matrix(launch):
    more = "env: {PYTORCH_NPU_ALLOC_CONF: 'expandable_segments:True'}"
    made = [launch(f"parallel: tp2, sleep: {level}", more=more) for level in (0, 1)]
    assert [each.env["PYTORCH_NPU_ALLOC_CONF"].split(":")[1] for each in made] == ["True", "False"]


def test_cpu_binding_is_off_unless_asked_for(launch):
    assert config(launch("parallel: tp2"))["enable_cpu_binding"] is False
    assert config(launch("parallel: tp2", more="additional_config: {enable_cpu_binding: yes}")) == {
        "enable_cpu_binding": True
    }


def test_ray_never_joins_a_running_cluster(launch):
    made = launch("parallel: pp2", more="serve: {distributed-executor-backend: ray}")
    assert made.env["RAY_ADDRESS"] == "local"
    assert (made.env["VLLM_HOST_IP"], made.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]) == ("127.0.0.1", "0")


def test_a_dp_rank_spans_hosts_only_where_vllm_can(launch):
    site = {"cards": (4,), "node": Node(2, 1, "192.0.2.1", (40000, 40001), "192.0.2.2", "eth0")}
    assert launch("parallel: tp2", site).env["HCCL_IF_IP"] == "192.0.2.2"
    with pytest.raises(HarnessError, match="span hosts"):
        launch("parallel: tp2", site, release="0.11.0")


@pytest.mark.parametrize(
    ("release", "model", "methods"),
    [
        ("0.23.0", "qwen3-8b", ["npu_matrix_reload_weights"]),
        ("0.23.0", "qwen3-8b-w8a8", []),
        ("0.25.1rc1", "qwen3-8b", ["reload_weights"]),
        ("0.25.1rc1", "qwen3-30b-a3b", ["npu_matrix_reload_weights"]),
        ("0.26.0rc1", "qwen3-30b-a3b", ["reload_weights"]),
    ],
)
def test_the_release_s_own_reload_is_used_where_it_works(plan, release, model, methods):
    engine, planned = plan(f"model: {model}, parallel: tp2, sleep: 1", release=release)
    calls = engine.reload_calls(planned.cases[0], Path("/changed"))
    assert [call["method"] for call in calls] == methods
    assert all("/changed" in str(call) for call in calls)
