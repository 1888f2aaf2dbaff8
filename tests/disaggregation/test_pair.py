"""The relay and the life of a pair, with `fake_vllm` for an engine."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from harness.cards.leases import Lease
from harness.engines.cpu.engine import CpuEngine
from harness.matrix.loading import read_matrix
from harness.planning.planner import Planner
from harness.platforms.cpu import CpuPlatform
from harness.platforms.platform import Options
from harness.services.completions import COMPLETIONS
from harness.services.deployment import MAIN, Deployment
from harness.services.errors import RequestFailed, ServerFault
from harness.services.multinode.follower import Follower
from harness.services.multinode.leader import GroupStarter
from harness.services.multinode.member import Member
from harness.services.starter import Starter
from tests.services.processes import alive

PYTHON = f"""#!/bin/sh
[ "$3" = serve ] && exec {sys.executable} -IS {Path(__file__).with_name("fake_vllm.py")} "$@"
exec {sys.executable} "$@"
"""


class ScriptedEngine(CpuEngine):
    def describe(self):
        return {}

    def prepare(self, progress):
        pass

    def fetch_model(self, case, progress):
        return Path("model")


def plan(folder, layout, more=""):
    python, matrix = folder / "python", folder / "matrix.yaml"
    python.write_text(PYTHON)
    python.chmod(0o755)
    matrix.write_text(
        f"backend: cpu\naxes: {{model: tiny-qwen-moe, parallel: {layout}, graph: eager}}\n{more}"
    )
    options = Options(engine_python=python, cold=True)
    planner = Planner([read_matrix(matrix)], ScriptedEngine(options, CpuPlatform(options)), None)
    return planner, planner.plan("pr").cases[0]


@contextmanager
def running(starter, case, folder, cards):
    deployment = Deployment(case, Lease(tuple(range(cards)), ()), folder)
    with closing(starter):
        try:
            yield deployment.start(MAIN, starter, case)
        finally:
            deployment.stop()


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    planner, case = plan(folder, "p_dp2_d_dp2", "decode: {serve: {data-parallel-external-lb: true}}")
    with running(Starter(planner.engine), case, folder, 4) as pair:
        yield pair, seen(pair)


@pytest.fixture
def pair(started):
    seen(started[0])
    return started[0]


def seen(pair):
    return {name: requests for name, part in pair.parts.items() if (requests := part.get("/seen"))}


def test_a_pair_is_ready_once_every_rank_has_had_a_hand_off(started):
    pair, first = started
    assert list(pair.routes) == ["from prefill-dp0 to decode-dp0", "from prefill-dp1 to decode-dp1"]
    assert sorted(request["rank"] for request in first["prefill"]) == ["0", "1"]
    assert (len(first["decode-dp0"]), len(first["decode-dp1"])) == (1, 1)


def test_a_prompt_goes_to_a_prefiller_for_one_token_and_then_to_the_pinned_decoder(pair):
    answer = pair.post(COMPLETIONS, {"prompt": [1, 2], "max_tokens": 9}, rank=1)
    requests = seen(pair)
    [first], [second] = requests.pop("prefill"), requests.pop("decode-dp1")
    assert (answer["choices"][0]["text"], requests) == ("[1, 2]!", {})
    assert (first["max_tokens"], first["kv_transfer_params"]["do_remote_decode"]) == (1, True)
    assert second["kv_transfer_params"] == {"from": f"{pair.name}-prefill", "of": [1, 2]}
    assert (second["max_tokens"], second["id"], second["rank"]) == (9, first["id"], None)


def test_each_choice_of_a_request_has_its_own_hand_off(pair):
    answer = pair.post(COMPLETIONS, {"prompt": ["a", "b"], "n": 2, "seed": 7}, rank=0)
    assert [(one["index"], one["text"]) for one in answer["choices"]] == list(
        enumerate(["a!", "a!", "b!", "b!"])
    )
    assert answer["usage"] == {"prompt_tokens": 4, "completion_tokens": 4, "total_tokens": 8}
    sent = [(one["kv_transfer_params"]["of"], one["seed"], one["n"]) for one in seen(pair)["decode-dp0"]]
    assert sorted(sent) == [("a", 7, 1), ("a", 8, 1), ("b", 7, 1), ("b", 8, 1)]


def test_the_streams_of_several_prompts_become_one(pair):
    *events, usage, done = pair.stream(COMPLETIONS, {"prompt": ["a", "b"], "stream": True})
    choices = [json.loads(event)["choices"][0] for event in events]
    assert sorted((choice["index"], choice["text"]) for choice in choices) == [(0, "a!"), (1, "b!")]
    assert (json.loads(usage)["usage"]["total_tokens"], done) == (6, "[DONE]")
    assert len({json.loads(event)["id"] for event in [*events, usage]}) == 1


@pytest.mark.parametrize("options", [{"prompt_logprobs": 0}, {"echo": True, "logprobs": 1}])
def test_prompt_logprobs_come_from_a_prefiller_alone(pair, options):
    pair.post(COMPLETIONS, {"prompt": "a", **options})
    [(name, [request])] = seen(pair).items()
    assert (name, "kv_transfer_params" in request) == ("prefill", False)


@pytest.mark.parametrize(
    ("path", "reached"),
    [
        ("/pause?mode=keep", ["decode-dp0", "decode-dp1"]),
        ("/reset_prefix_cache", ["prefill", "decode-dp0", "decode-dp1"]),
        ("/tokenize", ["decode-dp0"]),
    ],
)
def test_other_calls_reach_the_role_that_they_are_about(pair, path, reached):
    pair.post(path, {})
    assert {name: request["path"] for name, [request] in seen(pair).items()} == dict.fromkeys(reached, path)


def test_metrics_are_the_decoders_except_for_the_prefix_cache(pair):
    assert pair.get("/metrics").splitlines() == [
        'vllm:generation_tokens_total{server="0",engine="0"} 0',
        'vllm:generation_tokens_total{server="1",engine="0"} 0',
        'vllm:prefix_cache_hits_total{server="0",engine="0"} 1',
        'prefill_vllm:generation_tokens_total{server="0",engine="0"} 1',
    ]


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("refuse kv_producer", "HTTP 400.*too long"),
        ("refuse kv_consumer", "HTTP 400.*too long"),
        ("keep nothing", "HTTP 502.*without kv_transfer_params"),
        ("preempt", "HTTP 502.*recompute_scheduler_enable"),
    ],
)
def test_a_request_that_the_pair_cannot_answer_fails_with_the_reason(pair, prompt, words):
    with pytest.raises(RequestFailed, match=words):
        pair.post(COMPLETIONS, {"prompt": ["fine", prompt]})


def test_the_death_of_a_role_ends_the_pair_with_its_cause_and_both_logs(tmp_path):
    planner, case = plan(tmp_path, "p_tp1_d_tp1")
    with running(Starter(planner.engine), case, tmp_path, 2) as pair:
        processes = pair.process.processes()
        with pytest.raises(ServerFault, match="The prefill server exited with code 1") as raised:
            pair.post(COMPLETIONS, {"prompt": "crash kv_producer"})
    assert "RuntimeError: the cache is torn" in str(raised.value)
    assert raised.value.cause.kind == "product"
    for role in ("prefill", "decode"):
        assert f"Log of {role}: {tmp_path / role / 'server.log'}" in str(raised.value)
    assert (len(processes), alive(processes)) == (3, [])


def test_a_proxy_that_does_not_start_ends_the_pair(tmp_path):
    planner, case = plan(tmp_path, "p_tp1_d_tp1", "proxy: missing.py")
    with (
        pytest.raises(ServerFault, match="The proxy server exited with code 2 before it was ready") as raised,
        running(Starter(planner.engine), case, tmp_path, 2),
    ):
        pass
    assert str(tmp_path / "missing.py") in str(raised.value)


def test_a_decoder_on_another_host_serves_and_its_death_is_explained(tmp_path):
    planner, case = plan(tmp_path, "p_tp2_2d_tp1")
    with socket.create_server(("127.0.0.2", 0)) as free:
        port = free.getsockname()[1]
    leader = GroupStarter(planner.engine, Member(2, 0, "127.0.0.2", port, 10))
    with ThreadPoolExecutor() as threads:
        following = threads.submit(
            Follower(Member(2, 1, "127.0.0.2", port, 10), planner, print).follow, case, 2
        )
        with running(leader, case, tmp_path, 2) as pair:
            hosts = [part.url.rpartition(":")[0] for part in pair.parts.values()]
            assert hosts == ["http://127.0.0.2", "http://127.0.0.1", "http://127.0.0.1"]
            with pytest.raises(ServerFault, match="The decode-1 server lost node 1") as raised:
                pair.post(COMPLETIONS, {"prompt": "crash kv_consumer"})
        following.result()
    assert "line 2: RuntimeError: the cache is torn" in str(raised.value)
    assert "kv_consumer" in (tmp_path / "decode-2/command.json").read_text()
