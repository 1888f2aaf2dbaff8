"""From `pytest -m multicard` to the report, with the shipped suites, on the stand-in host."""

import json

import pytest

from harness.testing import StandinHost

MATRIX = """
    axes:
      model: [toy-moe]
      parallel: [tp1, dp2_tp2_ep]
      graph: [eager]
      engine:
        healthy: {}
        dies: {env: {STANDIN_FAULT: die, STANDIN_FAULT_WORKER: 3}}
        dead_setting: {env: {VLLM_USE_V1: 1}}
    cover: all
"""
PREFIX = "toy_moe-dp2_tp2_ep-eager-"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    host = StandinHost(tmp_path_factory.mktemp("host"), cards=10)
    host.set(busy=[0], unhealthy=[1])
    return host


@pytest.fixture(scope="module")
def run(host):
    return host.pytest(MATRIX, "-m", "multicard", "-k", "not structured_output")  # it knows no grammar


def failures(case):
    return {check["name"]: check["message"] for check in case["checks"] if check["outcome"] != "passed"}


def test_only_a_healthy_server_passes(run):
    outcomes = {case_id.removeprefix(PREFIX): outcome for case_id, outcome in run.outcomes.items()}
    assert outcomes == {"healthy": "passed", "dies": "failed", "dead_setting": "error"}, run.output
    assert run.exit_code == 1


@pytest.mark.parametrize(
    ("case", "words"), [("dies", "died unexpectedly"), ("dead_setting", "does not read VLLM_USE_V1")]
)
def test_a_red_case_says_why(run, case, words):
    assert words in "".join(failures(run.cases[PREFIX + case]).values())
    assert words in run.output


def test_a_dead_setting_costs_no_card(run):
    assert not run.cases[PREFIX + "dead_setting"]["cards"]


def test_every_worker_reports_from_a_usable_card(run):
    case = run.cases[PREFIX + "healthy"]
    assert [worker["experts"]["local"] for worker in case["evidence"]] == [2] * 4
    command = json.loads((run.results / case["log"]).with_name("command.json").read_text())
    assert command["env"]["ASCEND_RT_VISIBLE_DEVICES"] == ",".join(map(str, case["cards"]))
    assert not {0, 1} & {card for case in run.cases.values() for card in case["cards"]}


def test_the_report_shows_the_causes(host, run):
    report = host.npu_matrix("report", run.results, "--out", host.folder / "report")
    pages = [
        file.read_text() for file in (host.folder / "report").iterdir() if file.suffix in (".html", ".md")
    ]
    assert len(pages) == 2, report.output
    assert all("died unexpectedly" in page and "does not read VLLM_USE_V1" in page for page in pages)


@pytest.mark.parametrize("symptom", ["ret is -8005", "npu-smi is not on PATH"])
def test_a_broken_driver_is_an_error_and_never_a_cpu_run(standin_host, symptom):
    standin_host.set(broken=True)
    if "PATH" in symptom:
        standin_host.engine_python.with_name("npu-smi").unlink()
    run = standin_host.pytest("backend: cpu\naxes: {model: toy}")
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR
    assert symptom in run.output and "Traceback" not in run.output
    assert not list(run.results.rglob("server.log"))
