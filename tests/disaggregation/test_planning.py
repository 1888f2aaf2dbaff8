"""From a matrix with a prefiller and a decoder to the launch of each server."""

import json

import pytest

from harness.engines.detect import open_engine
from harness.engines.launch import Span, node_count
from harness.engines.pair import example_launches, place_servers
from harness.errors import InputError
from harness.matrix.loading import read_matrix
from harness.matrix.parallel import Parallel
from harness.matrix.proxy import fill_in
from harness.planning.planner import Planner
from harness.platforms.platform import Options
from harness.results.attempt import cleaner
from harness.services.ports import PortBlocks, reserve

ENGINE = open_engine(Options("ascend", release="0.23.0", soc="a3", planning_only=True))
EXTERNAL = "serve: {data-parallel-external-lb: true}"


@pytest.fixture
def plan(tmp_path):
    def make(axes, more="", model="qwen3-30b-a3b"):
        path = tmp_path / "matrix.yaml"
        path.write_text(f"backend: ascend\ncover: all\naxes: {{model: {model}, {axes}}}\n{more}")
        return Planner([read_matrix(path)], ENGINE, None).plan("pr")

    return make


def option(launch, name):
    return launch.argv[launch.argv.index(f"--{name}") + 1]


@pytest.mark.parametrize(
    ("written", "label", "cards"),
    [
        ("P-TP2 d-ep+dp2", "p_tp2_d_dp2_ep", 4),
        ("2p_dp2_tp8_ep_1d_dp32_ep", "2p_dp2_tp8_ep_d_dp32_ep", 64),
        ("p_pcp4_pp2_3d_tp1", "p_pp2_pcp4_3d_tp1", 11),
    ],
)
def test_a_pairs_layout_has_one_label(written, label, cards):
    layout = Parallel.parse(written)
    assert (str(layout), layout.cards) == (label, cards)


@pytest.mark.parametrize(
    "written", ["p_tp2", "d_tp1_p_tp1", "0p_tp1_d_tp1", "p_tp1_d_tp1_d_tp1", "999p_tp2_d_tp1"]
)
def test_a_wrong_layout_is_refused(written):
    with pytest.raises(ValueError, match=r"is not a layout|the limit is"):
        Parallel.parse(written)


def test_each_role_gets_its_own_settings_and_a_lone_server_gets_neither(plan):
    more = "env: {A: shared, B: shared}\nprefill: {env: {A: first, API_TOKEN: s3cr3t-value}}\n"
    more += "decode: {env: {B: null}}"
    pair, lone = plan("parallel: {tp2: {}, p_tp2_d_tp2: {decode: {env: {A: second}}}}", more).cases
    assert lone.env == {"A": "shared", "B": "shared"}
    assert pair.roles["prefill"].env == {"A": "first", "B": "shared", "API_TOKEN": "s3cr3t-value"}
    assert pair.roles["decode"].env == pair.env == {"A": "second"}
    assert ("qwen_pd" in pair.keywords, "qwen_pd" in lone.keywords) == (True, False)
    assert cleaner(pair)("it is s3cr3t-value") == "it is ***"


def test_the_connector_is_filled_in_around_what_the_matrix_wrote(plan):
    more = "serve: {kv-transfer-config: {kv_connector_extra_config: {use_ascend_direct: true}}}"
    [case] = plan("parallel: p_tp2_pp2_d_dp2_ep, graph: p_eager_d_acl_decode", more).cases
    prefill, decode = example_launches(ENGINE, case).values()
    sent, taken = (json.loads(option(launch, "kv-transfer-config")) for launch in (prefill, decode))
    assert (sent["kv_role"], taken["kv_role"]) == ("kv_producer", "kv_consumer")
    assert taken["kv_port"] >= sent["kv_port"] + 5
    assert (
        sent["kv_connector_extra_config"]
        == taken["kv_connector_extra_config"]
        == {
            "use_ascend_direct": True,
            "prefill": {"dp_size": 1, "tp_size": 2, "pp_size": 2},
            "decode": {"dp_size": 2, "tp_size": 1},
        }
    )
    assert ("--enforce-eager" in prefill.argv, "--enforce-eager" in decode.argv) == (True, False)
    assert "FULL_DECODE_ONLY" in option(decode, "compilation-config")
    assert [launch.env["ASCEND_RT_VISIBLE_DEVICES"] for launch in (prefill, decode)] == ["0,1,2,3", "4,5"]


def test_inside_a_multi_connector_only_the_transfer_gets_ports(plan):
    inner = "[{kv_connector: MooncakeConnectorV1}, {kv_connector: AscendStoreConnector}]"
    config = f"{{kv_connector: MultiConnector, kv_connector_extra_config: {{connectors: {inner}}}}}"
    [case] = plan("parallel: p_tp2_d_tp2", f"serve: {{kv-transfer-config: {config}}}").cases
    outer = json.loads(option(example_launches(ENGINE, case)["decode"], "kv-transfer-config"))
    transfer, pool = outer["kv_connector_extra_config"]["connectors"]
    assert (transfer["kv_role"], "kv_port" in transfer) == ("kv_consumer", True)
    assert pool == {"kv_connector": "AscendStoreConnector", "kv_role": "kv_consumer"}


def test_external_dp_ranks_are_servers_that_share_their_groups_ports(plan):
    [case] = plan("parallel: p_tp2_d_dp2_tp2_ep", EXTERNAL).cases
    launches = example_launches(ENGINE, case)
    assert list(launches) == ["prefill", "decode-dp0", "decode-dp1"]
    prefill, *ranks = launches.values()
    assert [option(rank, "data-parallel-rank") for rank in ranks] == ["0", "1"]
    assert len({option(launch, "port") for launch in launches.values()}) == 3
    shared = {(option(rank, "data-parallel-rpc-port"), rank.env["HCCL_IF_BASE_PORT"]) for rank in ranks}
    [(_, hccl_port)] = shared
    assert hccl_port != prefill.env["HCCL_IF_BASE_PORT"]


def test_servers_share_a_host_where_they_fit_and_else_take_whole_hosts(plan):
    [case] = plan("parallel: 3p_tp8_d_dp4_tp8_ep", f"decode: {{{EXTERNAL}}}").cases
    assert node_count(case.parallel, 16) == 4
    assert {placed.name: placed.span for placed in place_servers(case, 16)} == {
        "prefill-1": Span(0, 1, 0, 8),
        "prefill-2": Span(0, 1, 8, 8),
        "prefill-3": Span(1, 1, 0, 8),
        "decode-dp0": Span(2, 1, 0, 8),
        "decode-dp1": Span(2, 1, 8, 8),
        "decode-dp2": Span(3, 1, 0, 8),
        "decode-dp3": Span(3, 1, 8, 8),
    }


@pytest.mark.parametrize(
    ("axes", "more", "reason"),
    [
        ("parallel: p_tp3_d_tp2", "", "heads do not divide by TP 3"),
        ("parallel: p_tp2_d_tp4", "", "prefiller's TP to be at least a decoder's"),
        ("parallel: p_tp2_d_tp2_pp2", "", "no PP on a decoder"),
        ("parallel: p_tp2_d_tp2, graph: p_ge_d_eager", "", "has no GE"),
        ("parallel: p_tp2_d_tp2, sleep: 1", "", "sleep frees the KV cache"),
        ("parallel: p_tp2_d_tp2, launcher: external", "", "need `vllm serve`"),
        ("parallel: tp2, nz: p_0_d_2", "", "nz p_nz0_d_nz2 needs a layout with a prefiller"),
        ("parallel: dp2_tp2", EXTERNAL, "external DP needs a layout with a prefiller"),
    ],
)
def test_what_cannot_run_is_left_out_with_the_reason(plan, axes, more, reason):
    planned = plan(axes, more)
    assert (planned.cases, reason in planned.left_out[0].reason) == ([], True)


def test_a_pairs_plain_reference_is_its_prefiller_alone(plan):
    [case] = plan("parallel: p_dp2_tp2_ep_d_tp2", f"{EXTERNAL}\nprefill: {{serve: {{seed: 3}}}}").cases
    plain = Planner([case.matrix], ENGINE, None).plain(case, "eager")
    assert (str(plain.parallel), plain.serve["seed"], plain.has_external_dp) == ("dp2_tp2_ep", 3, False)


def test_a_lone_server_is_within_a_pair_and_not_the_reverse():
    lone, pair, wider = map(Parallel.parse, ("tp2", "p_tp1_d_tp2", "2p_tp2_d_tp2"))
    assert (lone.is_within(pair), pair.is_within(wider)) == (True, True)
    assert (pair.is_within(lone), wider.is_within(pair)) == (False, False)


def test_a_dense_model_has_no_external_dp(plan):
    assert "write 2d_tp1" in plan("parallel: p_tp1_d_dp2", EXTERNAL, model="qwen3-8b").left_out[0].reason


@pytest.mark.parametrize(
    ("layout", "more", "words"),
    [
        ("tp2", "prefill: {env: {A: 1}}", "`prefill` needs a layout with a prefiller"),
        ("p_tp2_d_tp2", "decode: {serve: {enforce-eager: true}}", "set by the `graph` axis"),
        (
            "p_tp2_d_tp2",
            "decode: {serve: {kv-transfer-config: {kv_port: 1}}}",
            "'kv_port' is set by the harness",
        ),
        ("p_tp2_d_tp2", "serve: {kv-transfer-config: mooncake}", "expected a mapping"),
        ("p_tp2_d_tp2", "proxy: a.py --port {prot}", "Did you mean.*port"),
        (
            "p_tp2_d_tp2",
            "serve: {kv-transfer-config.kv_connector: MooncakeLayerwiseConnector}",
            "needs a proxy",
        ),
    ],
)
def test_a_mistake_is_refused_at_its_line(plan, layout, more, words):
    with pytest.raises(InputError, match=words) as raised:
        plan(f"parallel: {layout}", more)
    assert raised.value.place.line == 4


def test_a_proxy_is_found_beside_its_matrix_and_gets_the_usual_arguments(plan, tmp_path):
    direct, proxied = plan(
        "parallel: p_tp2_d_tp2, via: {direct: {proxy: none}, proxied: {}}", "proxy: a b.py"
    ).cases
    assert direct.proxy == []
    assert proxied.proxy[:4] == [str(tmp_path / "a"), "b.py", "--host", "{host}"]


def test_a_word_of_a_proxys_command_is_repeated_for_each_server():
    values = {"port": ["1"], "decode_urls": ["a", "b"]}
    assert fill_in(["{port}", "--decode={decode_urls}"], values) == ["1", "--decode=a", "--decode=b"]


def test_a_block_of_ports_is_held_until_the_pair_stops():
    with PortBlocks() as ports:
        last = ports.take(5) + 4
        with pytest.raises(OSError, match="in use"):
            reserve(last)
    reserve(last).close()
