"""One verdict: whatever happens in a run, all who tell of it agree."""

import json
import random
from pathlib import Path

import pytest

from harness.errors import HarnessError
from harness.results.verdict import full_durations, require_fit_for_baseline

SUITE = """
import json
from harness.errors import Findings, HarnessError

def act(name, case, request):
    action = json.loads(request.config.rootpath.joinpath("script").read_text())[case.id][name]
    if "xfail" in action:
        request.applymarker(pytest.mark.xfail(strict="strict" in action))
    if action in ("fail", "xfail"):
        raise AssertionError("a new bug")
    if action in ("error", "xfail, not judged"):
        raise HarnessError("the old bug")
    if action == "known":
        raise AssertionError("the old bug")
    if action == "known and new":
        raise Findings(["the old bug", "a new bug"])
    if action == "skip":
        pytest.skip("not today")
    if action == "in part":
        request.getfixturevalue("not_judged").append("task t: no baseline")
    if action == "teardown":
        request.addfinalizer(lambda: 1 / 0)
    if action.endswith("subtest"):
        with request.getfixturevalue("subtests").test():
            raise AssertionError("the old bug" if "known" in action else "a new bug")
    if action == "interrupt":
        raise KeyboardInterrupt
    if action == "exit 0":
        pytest.exit("enough", returncode=0)

def test_first(case, request):
    act("test_first", case, request)

def test_second(case, request):
    act("test_second", case, request)

def test_no_case(request):
    assert json.loads(request.config.rootpath.joinpath("script").read_text())["no case"]
"""
WAIVERS = """
waivers:
  - {axes: {model: m}, check: test_first, shows: the old bug, reason: r, link: l, expires: %s}
"""
CASES = ("m-tp1", "m-tp2")
CHECKS = ("test_first", "test_second")
RED = ("fail", "error", "known and new", "teardown", "subtest", "strict xfail", "xfail, not judged")
KNOWN = ("known", "known subtest")  # red unless the waiver holds
IN_PART = ("skip", "in part", "xfail")
STOPS = ("interrupt", "exit 0")
# The options, and the cases and checks of the suite that they select.
SELECTIONS = [
    ([], CASES, CHECKS),
    ([], CASES, CHECKS),
    (["-x"], CASES, CHECKS),
    (["--record"], CASES, CHECKS),
    (["-k", "not second"], CASES, CHECKS[:1]),
    (["-m", "multicard"], CASES[1:], CHECKS),
    (["suites/test_own.py"], CASES, CHECKS),
]
ACTIONS = ("pass", "pass", *RED, *KNOWN, *KNOWN, *IN_PART, *STOPS, "no case")


@pytest.mark.parametrize("seed", range(len(ACTIONS) + 10))
def test_exit_code_summary_record_junit_report_and_gate_agree(project, seed):
    draw = random.Random(seed)
    script = {case: dict.fromkeys(CHECKS, "pass") for case in CASES}
    # Each action is tried alone on the check that has a waiver, and then some among others.
    script["m-tp2"]["test_first"] = ACTIONS[seed % len(ACTIONS)]
    if seed >= len(ACTIONS):
        script["m-tp2"]["test_first"] = draw.choice((*KNOWN, *IN_PART, *STOPS))
        script["m-tp1"][draw.choice(CHECKS)] = draw.choice(ACTIONS)
        script["m-tp2"]["test_second"] = draw.choice(("pass", *IN_PART))
    script["no case"] = script["m-tp2"]["test_first"] != "no case"
    options, cases, checks = draw.choice(SELECTIONS)
    waiver_holds = draw.random() < 0.7
    project.write("script", json.dumps(script))
    project.write("fixtures/waivers.yaml", WAIVERS % ("2999-01-01" if waiver_holds else "2020-01-01"))

    # What should come of it, worked out with none of the harness's code.
    red = not script["no case"] and "-m" not in options
    partial = bool(options) and options != ["-x"]
    gaps = partial
    waived = False
    skipped_whole = False
    for case in cases:
        actions = [script[case][check] for check in checks]
        skipped_whole |= "suites/test_own.py" in options and set(actions) == {"skip"}
        for check, action in zip(checks, actions, strict=True):
            known = action in KNOWN and waiver_holds and check == "test_first"
            red |= action in (*RED, *STOPS, *KNOWN) and not known
            waived |= known or action == "xfail"
            gaps |= known or action in IN_PART

    project.write("suites/test_own.py", f"import pytest\n{SUITE}")
    project.command("shards", "--out=plan")
    run = project.run(*options, "--results=results/a2-1")
    report = json.loads(project.command("report", "results", "--json").output)
    page, markdown = (Path("report", name).read_text("utf-8") for name in ("index.html", "summary.md"))
    gate = project.command("report", "results", "--plan=plan")
    record = run.record

    said_red = {
        "exit code": run.exit_code != 0,
        "summary": not run.verdict.startswith("GREEN: "),
        "record": not record.verdict.green,
        "JUnit": run.junit_is_red,
        "report": not report["green"],
        "page": '<header class="failed">' in page,
        "Markdown": markdown.startswith("## ❌"),
    }
    assert said_red == dict.fromkeys(said_red, red)
    assert gate.exit_code == int(red or partial or skipped_whole)
    assert run.verdict.endswith(record.verdict.line)
    assert record.verdict.line.startswith(report["headline"])
    if not red:
        said_gaps = [run.verdict, page, markdown, record.verdict.line]
        assert ["Not judged in full" in text for text in said_gaps] == [gaps] * 4
        assert (record.verdict.whole, report["whole"]) == (not gaps, not gaps)
        assert ("WAIVED " in run.output) == waived
    if options == ["--record"] and not (red or waived):
        require_fit_for_baseline(record)
    else:
        with pytest.raises(HarnessError):
            require_fit_for_baseline(record)


def test_a_run_in_which_every_case_was_skipped_is_red(project):
    run = project.run("suites", suite="def test_none(case): pytest.skip()")
    assert run.exit_code == 1
    assert run.verdict.startswith("RED: No case was judged.")
    assert run.junit_is_red


def test_another_plugins_complaint_is_in_the_verdict(project):
    project.write("conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 7")
    run = project.run(suite="def test_own(case): pass")
    assert run.exit_code == 7
    assert run.record.errors == ["pytest ended with exit code 7. Its output says why."]
    assert run.junit_is_red


def test_an_emulated_run_says_so_first_and_satisfies_no_plan(project):
    project.command("shards", "--out=plan")
    run = project.run("--emulate", "--results=results/a2-1")
    warning = "This ran on an emulated device, not on an NPU."
    assert run.exit_code == 0
    assert run.output.partition("= npu-matrix =")[2].splitlines()[1] == warning
    assert warning in run.verdict
    project.command("report", "results")
    assert warning in Path("report/index.html").read_text("utf-8").partition("</header>")[0]
    assert Path("report/summary.md").read_text("utf-8").splitlines()[2] == f"**{warning}**"
    assert project.command("report", "results", "--plan=plan").exit_code == 1


def test_only_a_full_pass_says_how_long_a_case_takes(project):
    record = project.run().record
    for case in record.cases:
        case.started, case.ended = 1.0, 11.0
    record.cases[1].not_run = ["test_waking"]
    assert full_durations(record) == {"m-tp1": 10.0}
    record.recording = True
    assert full_durations(record) == {}
