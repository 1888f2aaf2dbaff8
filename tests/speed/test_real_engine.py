"""Counters on real vLLM. They do not depend on how busy the machine is."""

from contextlib import closing

import pytest

from harness.cards.leases import Lease
from harness.checks.workloads import Workloads
from harness.engines.detect import open_engine
from harness.matrix.loading import read_matrix
from harness.planning.planner import Planner
from harness.platforms.platform import Options
from harness.services.deployment import MAIN, Deployment
from harness.services.starter import Starter
from harness.speed.counters import compare_counts, count_work, fixed_prompts

pytestmark = pytest.mark.engine

MATRIX = """
backend: cpu
axes:
  model: tiny-qwen
  graph: eager
  blocks:
    many: {serve: {num-gpu-blocks-override: 256}}
    few: {serve: {num-gpu-blocks-override: 48}}
serve: {max-num-batched-tokens: 128}
"""


def test_a_small_kv_cache_shows_in_the_counters(tmp_path):
    (tmp_path / "m.yaml").write_text(MATRIX)
    engine = open_engine(Options("cpu"))
    planner = Planner([read_matrix(tmp_path / "m.yaml")], engine, None)
    counts = []
    with closing(Starter(engine)) as starter:
        for blocks in ("many", "few"):
            case = planner.case(f"tiny_qwen-eager-{blocks}")
            deployment = Deployment(case, Lease((0,), ()), tmp_path / blocks)
            try:
                workloads = Workloads(deployment.start(MAIN, starter, case))
                counts.append(count_work(workloads, fixed_prompts(workloads)))
            finally:
                deployment.stop()
    many, few = counts
    assert many.queued
    assert (many.kv_cache_tokens, few.kv_cache_tokens) == (256 * 32, 48 * 32)
    results = compare_counts(few, many, "other build", 0.05)
    assert {each.metric: each.outcome for each in results} == {
        "steps": "failed",
        "preemptions": "failed",
        "prefix cache hits": "passed",
        "KV cache capacity": "failed",
    }
