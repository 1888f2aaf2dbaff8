"""What the harness assumes of Mooncake's connectors, against each release's source.

test_launches.py gives the shipped pairs' settings to each release's own parser and connector.
"""

import ast
import re

import pytest

from harness.engines.ascend.connector import DEFAULT_CONNECTOR
from harness.engines.launch import kv_port_count
from harness.matrix.parallel import Parallel

pytestmark = pytest.mark.contract

LAYOUT = Parallel(dp=3, tp=5, pp=7, pcp=2)
# For the last DP rank, by the last word of each name in a connector's sum for its port.
SIZES = {
    "kv_port": 0,
    "pcp_rank": 0,  # counted with the workers
    **dict.fromkeys(("data_parallel_rank", "data_parallel_rank_local", "data_parallel_index", "dp_rank"), 2),
    **dict.fromkeys(("tensor_parallel_size", "tp_size"), LAYOUT.tp),
    **dict.fromkeys(("pipeline_parallel_size", "pp_size"), LAYOUT.pp),
    **dict.fromkeys(("prefill_context_parallel_size", "pcp_size"), LAYOUT.pcp),
    "max_device_id": LAYOUT.cards,
}


def connector(published, name="mooncake_connector"):
    return published.text(f"vllm_ascend/distributed/**/{name}.py")


def test_the_default_connector_is_registered(published):
    assert re.search(
        rf'\(\s*"{DEFAULT_CONNECTOR}",', published.text("vllm_ascend/distributed/**/__init__.py")
    )


def test_the_ports_that_connectors_listen_on_are_reserved(published):
    files = (
        "mooncake_connector",
        "mooncake_hybrid_connector",
        "mooncake_layerwise_connector",
        "mooncake/base_*",
    )
    sums = []
    for file in files:
        for node in ast.walk(ast.parse(connector(published, file))):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "self.side_channel_port":
                sums.append(re.sub(r"[\w.]*\.", "", ast.unparse(node.value)))
    sums = [written for written in sums if written != "side_channel_port"]  # only passed on
    assert len(sums) >= 4
    for written in sums:
        workers = 1 if "max_device_id" in written else LAYOUT.cards_per_rank  # each adds its own number
        assert eval(written, {}, SIZES) + workers <= kv_port_count(LAYOUT), written


def test_the_layouts_that_the_planner_leaves_out_are_refused(published):
    for source in filter(None, (connector(published), connector(published, "mooncake_hybrid_connector"))):
        assert re.search(r"if self._prefill_tp_size < self._decode_tp_size:\s+raise", source)
        # Before it had that assertion, it knew nothing of pipeline stages.
        assert "decode pp size must be 1" in source or "pp_size" not in source


def test_the_relay_speaks_the_connectors_protocol(published):
    source = connector(published)
    assert re.search(
        r'params.get\("do_remote_decode"\)\s+or request.status != \S+FINISHED_LENGTH_CAPPED', source
    )
    assert re.search(r"do_remote_prefill=True,\s+do_remote_decode=False", source)
    assert "metaserver" in connector(published, "mooncake_layerwise_connector")


def test_its_proxies_take_the_usual_arguments(published):
    for name in ("load_balance_proxy_server_example", "load_balance_proxy_layerwise_server_example"):
        script = published.text(f"examples/disaggregated_prefill_v1/{name}.py")
        for option in (
            "host",
            "port",
            "prefiller-hosts",
            "prefiller-ports",
            "decoder-hosts",
            "decoder-ports",
        ):
            assert f'"--{option}"' in script, name
