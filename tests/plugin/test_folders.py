"""A run's folder holds that run's verdict, and no other."""

import pytest

from harness.results.record import load_run
from harness.results.writer import claim_folder, link_latest
from tests.results.runs import result, run_of

TYPOS = ["--case=m-tp3", "--teir=pr", "--tier=nighly", "-k=nothing", "suites/none.py"]


@pytest.mark.parametrize("typo", TYPOS)
def test_a_refused_run_does_not_leave_the_previous_one_as_the_latest(project, typo):
    run_of(result()).save(project.folder / "results/earlier")
    link_latest(project.folder / "results/earlier")
    assert project.run(typo).exit_code != 0
    report = project.command("report", "results/latest")
    assert report.exit_code == 2
    assert "A run that was refused leaves none" in report.output


@pytest.mark.parametrize("option", ["--collect-only", "--help"])
def test_looking_is_no_run(project, option):
    run_of(result()).save(project.folder / "results/earlier")
    link_latest(project.folder / "results/earlier")
    assert project.run(option).record.cases[0].id == "m"


@pytest.mark.parametrize("typo", TYPOS[:2])
def test_a_reused_folder_keeps_no_verdict_and_no_failed_reference(project, typo):
    folder = project.folder / "reused"
    run_of(result()).save(folder)
    project.write("reused/junit.xml", "")
    project.write("reused/references/case-1.log", "Address already in use")
    assert project.run(typo, "--results", "reused").exit_code == pytest.ExitCode.USAGE_ERROR
    assert sorted(file.name for file in folder.glob("[!.]*")) == ["junit.xml.old", "results.json.old"]
    assert load_run(folder / "results.json.old").cases[0].outcome == "passed"


def test_a_folder_that_another_run_is_writing_is_refused_untouched(project):
    folder = project.folder / "shared"
    with claim_folder(folder):
        run_of(result("failed")).save(folder)
        second = project.run("--results=shared")
    assert second.exit_code == pytest.ExitCode.USAGE_ERROR
    assert f"another run is writing into {folder}" in second.output
    assert second.cases["m"].outcome == "failed"
    assert project.run("--results=shared").exit_code == 0
