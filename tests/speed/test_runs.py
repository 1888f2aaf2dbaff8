"""A whole run on the stand-in host. It allows any speed, so a busy machine cannot fail it."""

import json

MATRIX = "axes: {model: toy}\nbenchmarks: {name: chat, input: 8, output: 1, concurrency: 2}"


def test_two_builds_swap_cards_and_need_no_baseline(standin_host):
    options = (f"--against={standin_host.engine_python}", "--slowdown=1000", "--speed-seconds=1")
    run = standin_host.pytest(MATRIX, *options, "-k", "logprobs_against or test_benchmarks or speed_against")
    case = run.cases["toy"]
    assert [check["name"] for check in case["checks"]] == ["test_logprobs_against", "test_speed_against"]
    assert case["checks"][0]["outcome"] == "passed", run.output
    assert {"decode, batch of 16", "chat", "launch"} <= {
        each["workload"] for each in case["checks"][1]["speed"]
    }
    assert case["cards"] == [0, 1]
    log = (run.results / "debug.log").read_text()
    for service, card in (("against", 1), ("main", 0), ("main", 1), ("against", 0)):
        assert f"starting {service} (toy) on cards ({card},)" in log
    assert "--against=" in case["reproduce"]
    assert "against fingerprint" in json.loads((run.results / "results.json").read_text())["versions"]
    assert "names a build with the same code as ours" in run.output
