import pytest

SUITE = """
    @pytest.mark.check(tiers=["nightly", "weekly"])
    def test_long(case, tier, measured): measured["tier"] = tier
"""


def test_a_check_of_other_tiers_is_named_and_leaves_the_run_whole(project):
    record = project.run(suite=SUITE).record
    assert record.cases[0].left_out == {"test_long": "runs only with --tier nightly or weekly"}
    assert record.verdict.whole


def test_a_check_knows_its_tier(project):
    case = project.run("--tier=nightly", suite=SUITE).record.cases[0]
    assert [check.measured for check in case.checks if check.name == "test_long"] == [{"tier": "nightly"}]


def test_an_unknown_tier_is_refused(project):
    run = project.run(suite=SUITE.replace('["nightly", "weekly"]', '"nigthly"'))
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR
    assert "knows no tier 'nigthly'. Did you mean 'nightly'?" in run.output
