"""Each check that the user wrote is run, refused, or named as not run."""

import pytest

from harness.errors import HarnessError
from harness.results.verdict import require_fit_for_baseline
from tests.plugin.project import MATRIX, PACKAGED


def outcomes(case):
    return {check.name: check.outcome for check in case.checks}


def test_your_own_suites_run_whatever_their_files_are_called(project):
    project.write("suites/test_label.py", PACKAGED["test_label.py"])  # as in a checkout
    project.write("suites/test_accuracy.py", "import helper\ndef test_mine(case): assert helper.GOOD")
    project.write("suites/helper.py", "GOOD = False")
    project.write("suites/more/deep_test.py", "def test_deep(case): pass")
    run = project.run()
    assert run.exit_code == 1
    assert outcomes(run.cases["m-tp1"]) == {
        "test_label": "passed",
        "test_mine": "failed",
        "test_deep": "passed",
        "test_accuracy": "passed",
    }
    assert run.record.notices == []


def test_your_check_replaces_the_packaged_one_of_its_file_and_name(project):
    project.write("suites/test_accuracy.py", "def test_accuracy(case): assert False")
    run = project.run()
    assert outcomes(run.cases["m-tp1"]) == {"test_label": "passed", "test_accuracy": "failed"}
    assert "test_accuracy in suites/test_accuracy.py replaces the packaged check" in run.output


@pytest.mark.parametrize(
    ("suite", "words"),
    [
        (
            "def test_same(case): pass\nclass TestMore:\n    def test_same(self, case): pass",
            "test_own.py:4: test_same is also the name of the check at suites/test_own.py:2",
        ),
        ("def test_label(case): pass", "test_label is also the name of the check at"),
        ("@pytest.mark.check(wen=1)\ndef test_a(case): pass", "test_own.py:2: check() takes no 'wen'."),
        ("@pytest.mark.check(20)\ndef test_a(case): pass", "check() takes a function of the case"),
    ],
)
def test_a_check_that_cannot_be_understood_refuses_the_run(project, suite, words):
    run = project.run(suite=suite)
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR
    assert words in run.output


def test_when_picks_cases_and_takes_in_a_refusal_only_by_asking(project):
    axes = "parallel: [tp1, tp2], sleep: 1, nz: [0, 1]"
    project.write("matrices/m.yaml", MATRIX.replace("parallel: [tp1, tp2]", axes))
    suite = """
        @pytest.mark.check(lambda case: case.cards == 2)
        def test_wide(case): pass

        @pytest.mark.check(when=lambda case: case.expect == "refusal")
        def test_refusal(case): pass

        @pytest.mark.check(when=lambda case: case.cards == 1)
        class TestNarrow:
            @pytest.mark.check(order=1)
            def test_narrow(self, case): pass
    """
    cases = project.run("suites", suite=suite).record.cases
    ran = {(case.expect, case.axes["parallel"], *outcomes(case)) for case in cases}
    assert {entry for entry in ran if entry[0] == "pass"} == {
        ("pass", "tp1", "test_narrow"),
        ("pass", "tp2", "test_wide"),
    }
    assert {entry[2:] for entry in ran if entry[0] == "refusal"} == {("test_refusal",)}


@pytest.mark.parametrize(
    ("words", "not_run"),
    [
        (["suites/test_own.py"], {"test_label", "test_accuracy"}),
        (["suites/test_own.py::test_a"], {"test_label", "test_accuracy", "test_b[1]"}),
        (["--ignore=../packaged/test_label.py"], {"test_label"}),
        (["--deselect=suites/test_own.py::test_a"], {"test_a"}),
    ],
)
def test_a_partial_run_names_what_it_left_out_and_is_no_baseline(project, words, not_run):
    suite = "def test_a(case): pass\n@pytest.mark.parametrize('n', [1])\ndef test_b(case, n): pass"
    run = project.run(*words, "--record", suite=suite)
    assert set(run.cases["m-tp1"].not_run) == not_run
    assert all(name in run.verdict for name in not_run)
    with pytest.raises(HarnessError, match="the run is partial"):
        require_fit_for_baseline(run.record)


def test_a_suite_that_skips_itself_is_named(project):
    run = project.run(suite="pytest.importorskip('no_such_module')\ndef test_a(case): pass")
    assert "Not judged in full: suites/test_own.py skipped" in run.verdict


def test_lf_runs_what_failed_even_outside_the_cover(project):
    project.write("matrices/m.yaml", MATRIX.replace(": all", ": none\ninclude: {model: m, parallel: tp1}"))
    assert project.run("--case=m-tp2", suite="def test_own(case): assert False").exit_code == 1

    project.write("other.yaml", MATRIX.replace(", tp2", ""))
    elsewhere = project.run("--lf", "--matrix=other.yaml")
    assert elsewhere.exit_code == pytest.ExitCode.USAGE_ERROR
    assert "--lf cannot run m-tp2 again" in elsewhere.output

    again = project.run("--lf", "--results=again", suite="def test_own(case): pass")
    assert again.exit_code == 0
    assert again.record.ended
    [case] = again.record.cases
    assert (case.id, case.outcome, case.not_run) == ("m-tp2", "passed", ["test_label", "test_accuracy"])


def test_a_check_whose_need_is_lacking_is_named_and_leaves_its_case_whole(project):
    axes = "parallel: tp2, launcher: [serve, external]"
    project.write("matrices/m.yaml", MATRIX.replace("parallel: [tp1, tp2]", axes))
    suite = """
        pytestmark = pytest.mark.check(needs="chat")
        @pytest.mark.check(needs=["streaming"])
        def test_stream(case): pass
    """
    run = project.run(suite=suite)
    serve, external = sorted(run.record.cases, key=lambda case: case.axes["launcher"], reverse=True)
    assert ("test_stream" in outcomes(serve), serve.left_out) == (True, {})
    assert "test_stream" not in outcomes(external)
    assert external.left_out == {"test_stream": "needs streaming: the external launcher does not stream"}
    assert run.record.verdict.whole


def test_an_unknown_need_is_refused_with_its_place(project):
    run = project.run(suite='@pytest.mark.check(needs={"streming"})\ndef test_it(case): pass')
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR
    assert "test_own.py:2: check() knows no need 'streming'. Did you mean 'streaming'?" in run.output


def test_a_run_of_only_the_failed_checks_cannot_become_a_baseline(project):
    project.run(suite="def test_own(case): assert False")
    again = project.run("--lf", "--record", "--results=again", suite="def test_own(case): pass")
    assert again.exit_code == 0
    assert again.cases["m-tp1"].not_run == ["test_label", "test_accuracy"]
    refused = project.command("baseline", "accept", "again")
    assert refused.exit_code != 0
    assert "test_label" in refused.output
