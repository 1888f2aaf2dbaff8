import json

import pytest

from harness.errors import InputError
from harness.files import SHIPPED, write_atomically
from harness.matrix.loading import load_matrices
from harness.results.waivers import read_waivers, waiver_findings
from harness.selection import known_check_names
from tests.plugin.project import MATRIX

KINDS = (
    "known",
    "other_words",
    "other_check",
    "unjudged",
    "crash",
    "expired",
    "fixed",
    "elsewhere",
    "no_waiver",
)
AXES = {"model": "m", "kind": {kind: {"env": {"KIND": kind}} for kind in KINDS}}
SUITE = """
import pytest
from harness.errors import HarnessError
from harness.services.errors import ServerFault
from harness.diagnose.triage import Cause

@pytest.mark.check(order=1)
def test_first(case):
    kind = case.axes["kind"]
    if kind == "unjudged":
        raise HarnessError("the old bug")
    if kind == "crash":
        raise ServerFault("it died", Cause(kind="product", title="A crash", remedy="", text="the old bug"))
    assert kind == "fixed", "a new bug" if kind == "other_words" else "The Old Bug"

def test_second(case, request):
    if case.axes["kind"] == "crash":
        request.getfixturevalue("server")
    assert case.axes["kind"] != "other_check", "the old bug"
"""
WAIVERS = """
waivers:
  - &waiver
    axes: {model: M, kind: [known, other_words, other_check, unjudged, crash, fixed]}
    check: test_first
    shows: the old bug
    reason: It is being fixed
    link: https://example.org/1
    expires: 2999-01-01
  - {<<: *waiver, axes: {kind: expired}, expires: 2020-01-01}
  - {<<: *waiver, axes: {kind: elsewhere}, releases: "<0.12"}
"""


def write_waivers(folder, text):
    write_atomically(folder / "fixtures/waivers.yaml", text)


def test_a_waiver_holds_for_its_own_failure_alone(project):
    write_waivers(project.folder, WAIVERS)
    project.write("matrices/m.yaml", MATRIX.replace("{model: m, parallel: [tp1, tp2]}", json.dumps(AXES)))
    outcome = project.run("suites", suite=SUITE)
    waived = {case.axes["kind"]: case.outcome for case in outcome.cases.values() if case.waiver}
    assert waived == {"known": "failed", "crash": "failed"}
    assert outcome.exit_code == 1
    assert "6 failed, 8 passed, 4 xfailed" in outcome.output
    assert "waived: It is being fixed (https://example.org/1, until 2999-01-01)" in outcome.output
    assert "waivers.yaml:3 (https://example.org/1) is for cases that now pass: m-fixed." in outcome.output
    assert "waivers.yaml:10 (https://example.org/1) expired on 2020-01-01" in outcome.output


def one_waiver(axes="{model: m}", check="test_own", shows="replayed none"):
    return (
        f"waivers: {{axes: {axes}, check: {check}, shows: {shows}, reason: r, link: l, expires: 2999-01-01}}"
    )


def test_a_waiver_covers_one_finding_and_a_waived_case_says_so(project):
    write_waivers(project.folder, one_waiver())
    suite = """
        from harness.errors import Findings
        def test_own(case):
            raise Findings(["the graph replayed none", "NZ is off"][: case.cards])
    """
    both = project.run("--results=both", suite=suite)
    assert both.exit_code == 1
    assert both.cases["m-tp2"].waiver is None
    assert "FAILED  m-tp2" in both.output
    assert "test_own: NZ is off" in both.output
    assert "(waived) the graph replayed none" in both.output

    known = project.run("--case=m-tp1", "--results=known")
    assert known.exit_code == 0
    assert "WAIVED  m-tp1" in known.output
    assert "Cases: 1 waived;" in known.output
    assert "FAILED" not in known.output
    assert "1 failed" not in known.output
    assert "test_own waived (1 case)" in known.verdict


def test_a_waiver_does_not_match_the_source_of_its_check(project):
    write_waivers(project.folder, one_waiver())
    suite = """
        def test_own(case):
            assert case, "replayed none"
            raise AssertionError
    """
    assert project.run(suite=suite).exit_code == 1


def test_an_xfail_does_not_excuse_a_crash(project):
    suite = SUITE.replace("@pytest.mark.check(order=1)", "@pytest.mark.xfail")
    axes = {"model": "m", "kind": {kind: AXES["kind"][kind] for kind in ("crash", "known")}}
    project.write("matrices/m.yaml", MATRIX.replace("{model: m, parallel: [tp1, tp2]}", json.dumps(axes)))
    cases = project.run(suite=suite).cases
    assert cases["m-known"].waiver
    assert (cases["m-crash"].outcome, cases["m-crash"].waiver) == ("failed", None)


@pytest.mark.parametrize(
    ("waiver", "words"),
    [
        (one_waiver("{modle: m}"), "the axis 'modle', which no matrix has. Did you mean 'model'?"),
        (
            one_waiver("{graph: acl-decod}"),
            "graph 'acl-decod', which no matrix has. Did you mean 'acl_decode'?",
        ),
        (one_waiver(check="test_labl"), "no check has that name. Did you mean 'test_label'?"),
        (one_waiver("{parallel: tp2, graph: eager}"), "no one matrix has all the values"),
        (one_waiver("{Graph: acl-decode}", check="'test_own[long]'"), ""),  # in a matrix that was not named
    ],
)
def test_a_waiver_that_matches_nothing_is_found(project, waiver, words):
    write_waivers(project.folder, waiver)
    project.write("matrices/other.yaml", MATRIX.replace("parallel: [tp1, tp2]", "graph: [eager, acl_decode]"))
    project.write("suites/test_own.py", "def test_own(case): pass")
    findings = waiver_findings(load_matrices([project.folder / "matrices/m.yaml"]), known_check_names())
    assert [words in finding.message for finding in findings] == [True] * bool(words)


def test_a_run_reports_a_waiver_that_matches_nothing_and_refuses_a_bad_file(project):
    write_waivers(project.folder, one_waiver("{modle: m}", check="test_label"))
    assert "fixtures/waivers.yaml:1: this waiver names the axis 'modle'" in project.run().output
    write_waivers(project.folder, one_waiver().replace("shows", "show"))
    assert project.run().exit_code == pytest.ExitCode.USAGE_ERROR


def test_a_waiver_needs_an_expiry_date(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_waivers(tmp_path, WAIVERS.replace("    expires: 2999-01-01\n", ""))
    with pytest.raises(InputError, match=r"waivers\.yaml:3: 'expires' is required"):
        read_waivers()
    write_waivers(tmp_path, WAIVERS.replace("2999-01-01", "01/04/2999"))
    with pytest.raises(InputError, match="year-month-day"):
        read_waivers()


def test_the_shipped_waivers_name_real_checks_and_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    suites = "".join(path.read_text() for path in (SHIPPED / "suites").glob("test_*.py"))
    models = {value.label for matrix in load_matrices(None) for value in matrix.axes["model"]}
    for _, waiver in read_waivers():
        assert f"def {waiver.check}(" in suites
        assert set(waiver.axes.get("model", ())) <= models
