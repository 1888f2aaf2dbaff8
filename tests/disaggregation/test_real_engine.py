"""One real pair over NIXL, behind a proxy that can go wrong. The shipped matrices judge healthy ones."""

import os
import signal
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from harness.api import LogprobComparator, ServerFault, Workloads, check_hand_off, check_transferred_kv
from harness.cards.leases import Lease
from harness.engines.detect import open_engine
from harness.matrix.loading import read_matrix
from harness.planning.planner import Planner
from harness.platforms.platform import Options
from harness.services.deployment import MAIN, Deployment
from harness.services.starter import Starter

pytestmark = pytest.mark.engine

MATRIX = f"""
backend: cpu
axes: {{model: tiny-qwen, parallel: p_tp1_d_tp1, graph: eager}}
proxy: ["{Path(__file__).with_name("faulty_proxy.py")}", "{{port}}", "{{prefill_urls}}", "{{decode_urls}}"]
"""


def test_a_dropped_hand_off_damaged_kv_and_a_dead_decoder_are_each_noticed(tmp_path, monkeypatch, request):
    fault = tmp_path / "fault"
    fault.write_text("none")
    monkeypatch.setenv("FAULT_FILE", str(fault))
    (tmp_path / "matrix.yaml").write_text(MATRIX)
    engine = open_engine(Options("cpu"))
    [case] = Planner([read_matrix(tmp_path / "matrix.yaml")], engine, None).plan("pr").cases
    deployment = Deployment(case, Lease((0, 1), ()), tmp_path)
    request.addfinalizer(deployment.stop)
    with closing(Starter(engine)) as starter:
        pair = deployment.start(MAIN, starter, case)
    sockets = [one for process in pair.process.processes() for one in process.net_connections("tcp")]
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    measured = {}
    workloads, oracle = Workloads(pair), LogprobComparator.of(pair, None, measured, [])

    check_hand_off(workloads, measured, [])
    check_transferred_kv(workloads, oracle)
    assert measured["taken by the decoder"] == measured["prompt tokens"]

    fault.write_text("dropped")
    check_transferred_kv(workloads, oracle)  # the answers are still right
    with pytest.raises(AssertionError, match="the decoder took 0 from the prefiller"):
        check_hand_off(workloads, measured, [])

    fault.write_text("damaged")
    check_hand_off(workloads, measured, [])  # the counters are still right
    with pytest.raises(AssertionError, match="suspect the KV transfer") as damaged:
        check_transferred_kv(workloads, oracle)
    print(damaged.value)

    os.kill(pair.parts["decode"].workers[0].pid, signal.SIGKILL)
    with pytest.raises(ServerFault, match=r"(?s)The decode server .*Log of prefill.*Log of decode") as dead:
        check_hand_off(workloads, measured, [])
    print(dead.value)
