"""Real pytest on the stand-in host. Starting a run is costly, so each one shows several things."""

import itertools
import json
import re
from xml.etree import ElementTree

import pytest

from harness.testing import StandinHost

MATRIX = "axes: {model: [toy], parallel: [tp2, pp2, tp4]}\ncover: all"
SUITE = """
    import os, signal, time
    from pathlib import Path
    import pytest

    def note(case, server, measured):
        measured.update(server=server.name, worker=os.environ.get("PYTEST_XDIST_WORKER"))

    def test_first(case, server, measured):
        note(case, server, measured)
        if case.cards == 2 and Path("meet").exists():  # passes only if both run at once
            Path(case.id).touch()
            while len(list(Path().glob("toy-*"))) < 2:
                time.sleep(0.01)

    def test_second(case, server, measured):
        note(case, server, measured)
        if case.id == "toy-pp2" and Path("crash").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        assert not Path("fail").exists()

    def test_third(case, server, measured):
        note(case, server, measured)

    def test_without_a_case():
        pass
"""


@pytest.fixture
def host(tmp_path):
    return StandinHost(tmp_path, cards=4)


def noted(case, what):
    return [check["measured"].get(what) for check in case["checks"]]


def test_cases_run_side_by_side_and_a_crashed_worker_costs_one_check(host):
    for switch in ("meet", "crash"):
        (host.project / switch).touch()
    run = host.pytest(MATRIX, "-n2", "--timeout=60", "--junitxml=junit.xml", suite=SUITE)

    assert "1 failed, 9 passed" in run.output
    assert run.outcomes == {"toy-tp2": "passed", "toy-pp2": "error", "toy-tp4": "passed"}
    assert [check["outcome"] for check in run.cases["toy-pp2"]["checks"]] == ["passed", "error", "passed"]
    assert "died or froze during this check" in run.cases["toy-pp2"]["checks"][1]["message"]
    assert len(set(noted(run.cases["toy-tp2"], "server"))) == 1
    for one, other in itertools.combinations(run.cases.values(), 2):
        apart = one["ended"] <= other["started"] or other["ended"] <= one["started"]
        assert apart or set(one["cards"]).isdisjoint(other["cards"])
    names = [test.get("name") for test in ElementTree.parse(host.project / "junit.xml").iter("testcase")]
    assert len(names) == 10
    assert "test_third[toy-pp2]" in names
    [durations] = (host.folder / "cache" / "durations").iterdir()
    assert json.loads(durations.read_text()).keys() == {"toy-tp2", "toy-tp4"}

    (host.project / "crash").unlink()
    matrix = f"--matrix={host.project / 'matrices/matrix1.yaml'}"
    again = host.finish(host.start_pytest(MATRIX, matrix, "--lf", "test_suite1.py"))
    assert "1 passed" in again.output
    assert noted(again.cases["toy-pp2"], "worker") == [None], "one case needs no worker"


def test_no_option_is_needed_and_the_first_failure_can_stop_the_run(host):
    (host.project / "fail").touch()
    host.set(unhealthy=[3])
    run = host.pytest(MATRIX, "-x", "-m", "multicard", "-k", "second", suite=SUITE)
    assert "created: 2/2 workers" in run.output
    assert re.search("stopping after [12] failures", run.output)  # the other worker finishes its case
    assert run.exit_code == pytest.ExitCode.TESTS_FAILED
    assert "toy-tp4 needs 4 aligned cards, but card 3 is unhealthy." in run.output
    assert "skipped" in run.outcomes.values()


@pytest.mark.parametrize("option", ["-n0", "--pdb"])
def test_a_run_can_be_kept_in_one_process(host, option):
    run = host.pytest(MATRIX, option, "-k", "first and not tp4", suite=SUITE)
    assert [noted(case, "worker") for case in run.cases.values()] == [[None], [None]]
    assert run.exit_code == 0
