import re

import pytest

from harness.cli.main import main
from harness.results.attempt import NotJudged
from harness.results.record import CheckResult, DeclaredAxes
from tests.results.runs import CRASH, START, figure, large_run, night, result, run_of, score


def test_failures_come_first_grouped_by_cause_across_runs(report):
    crash = {"cause": CRASH, "log": "cases/a/server.log"}
    shown = report(
        run_of(result(parallel="tp2", sleep=0), result("failed", fields=crash, parallel="tp2_ep", sleep=2)),
        run_of(
            result("failed", fields=crash, parallel="dp2_ep", sleep=2),
            result("failed", "logprobs are 0.31 apart", parallel="pp2", sleep=0),
            result("failed", "logprobs on DP rank 1 are 0.27 apart", parallel="pp2", sleep=1),
        ),
    )
    assert not shown.green
    assert re.findall(r'<section id="(\w+)"', shown.page)[:2] == ["failures", "matrix"]
    words = shown.words("failures")
    assert words.startswith("Failures 2 causes Vector core exception product 2 cases")
    assert "Remedy Read the plog." in words
    assert "All have EP sleep 2 Cases" in words
    assert "Reproduce pytest --case m-dp2_ep-sleep2 Narrow npu-matrix narrow m-dp2_ep-sleep2" in words
    assert "No log came with the record of shard-1. before RuntimeError: error code:507035 after" in words
    assert "test_load: logprobs are 0.31 apart failed 2 cases" in words
    assert shown.summary.startswith("## ❌ 4 of 5 cases did not pass")
    assert "2 cases · product · all with EP, sleep 2" in shown.summary


def test_a_check_that_could_not_judge_does_not_hide_one_that_failed(report):
    case = result("failed", "wrong weights")
    case.checks.insert(1, CheckResult(name="test_chat", outcome="error", message="no answer"))
    assert report(run_of(case)).words("failures").startswith("Failures 1 cause test_load: wrong weights")


@pytest.mark.parametrize(
    ("run", "verdict"),
    [
        (run_of(result("skipped")), "No case was judged"),
        (run_of(), "No case was judged"),
        (
            run_of(result(), result("skipped", fields={"checks": []}), ended=None),
            "Cut short after 1 of 2 cases",
        ),
        (run_of(result("error")), "1 of 1 case did not pass"),
    ],
)
def test_nothing_is_green_by_default(report, run, verdict):
    shown = report(run)
    assert not shown.green
    assert f"<h1>{verdict}</h1>" in shown.page


def test_a_green_report_still_shows_waivers_retries_and_partial_cases(report):
    shown = report(
        run_of(
            result("failed", "wrong", fields={"waiver": "an old bug"}, sleep=2),
            result(fields={"retried_after": CRASH, "not_run": ["test_accuracy"]}, sleep=0),
            notices=["The waiver expired."],
        )
    )
    assert shown.green
    assert "test_load: wrong known 1 case Check test_load wrong Waived an old bug" in shown.words("failures")
    for words in ("The waiver expired.", "m-sleep0 was launched twice"):
        assert words in shown.words("notices")
        assert words in shown.summary
    assert "<h1>1 of 2 cases passed (1 only in part), 1 waived</h1>" in shown.page
    for words in ("test_load waived (1 case)", "test_accuracy not run (1 case)"):
        assert words in shown.page.partition("</header>")[0]
        assert words in shown.summary


def test_changes_are_found_across_an_upgrade(report):
    before = [result(nz=0), result("failed", nz=1), result("failed", nz=2), result(model="old")]
    now = [result("error", nz=0), result(nz=1), result("failed", nz=2), result(model="young")]
    shown = report(
        run_of(*now, versions={"vllm": "2"}),
        previous=run_of(*before, release="0.18.0", versions={"vllm": "1"}),
    )
    assert shown.words("changes").endswith(
        "vllm 1 → 2 1 newly red m-nz0 1 fixed m-nz1 1 added young 1 no longer run old a2 0.18.0"
    )


def test_a_pair_counts_only_if_a_case_proved_its_label_and_was_judged(report):
    wrong_label = {"checks": [CheckResult(name="test_label", outcome="failed")]}
    axes = {"model": ["m"], "graph": ["eager", "acl"], "sleep": [0, 1, 2]}
    space = DeclaredAxes(matrix="demo", axes=axes, impossible=[("graph", "acl", "sleep", 2, "no such thing")])
    cases = [
        result(graph="eager", sleep=0),
        result("failed", graph="eager", sleep=1),
        result("error", graph="eager", sleep=2),
        result("failed", fields=wrong_label, graph="acl", sleep=0),
    ]
    words = report(run_of(*cases, spaces=[space])).words("pairs")
    assert "✓ 1 exercised ✕ 1 exercised, never passed ○ 3 missed · 1 impossible" in words
    assert "its case could not be judged graph eager + sleep 2" in words
    assert "its case did not prove its label graph acl + sleep 0" in words
    assert "no case of this tier or selection has both graph acl + sleep 1" in words
    assert "no such thing graph acl + sleep 2" in words


def test_what_was_not_judged_is_no_coverage_and_no_fix(report):
    cases = [
        result("failed", fields={"waiver": "an old bug"}, nz=0, sleep=0),
        result(fields={"not_run": ["test_waking"]}, nz=0, sleep=1),
        result(nz=1, sleep=0),
    ]
    cases[2].checks[1].not_judged = ["task gsm8k: no baseline"]
    shown = report(run_of(*cases), previous=run_of(result("failed", check="test_waking", nz=0, sleep=1)))
    assert "4 missed" in shown.words("pairs")
    assert "not judged in full: task gsm8k: no baseline nz 1 + sleep 0" in shown.words("pairs")
    assert "0 fixed" in shown.summary


def test_accuracy_has_intervals_and_cards_have_a_timeline(report):
    good = result(fields={"cards": [0, 1], "started": START + 30, "ended": START + 60}, nz=0)
    bad = result("failed", nz=1)
    good.checks[1].scores, bad.checks[1].scores = [score(0.8)], [score(0.7, passed=False)]
    shown = report(run_of(good, bad, cards=8))
    row = "m-nz1 gsm8k exact_match, 200 of 1,319 items 0.700 0.800 ✕ -0.100 -0.120 to -0.080"
    assert row in shown.words("accuracy")
    assert "2 of 8 cards used, 12% busy over 60 s" in shown.words("cards")
    assert "6 cards stayed idle" in shown.words("cards")
    assert "The slowest cases m-nz0 30 s on 2 cards" in shown.words("cards")
    assert shown.page.count("left:50.00%;width:50.00%") == 2


def test_text_stays_text_in_the_summary(report):
    shown = report(run_of(result("failed", "[a](http://b) <img> | @c\n```\n# heading")))
    assert r"### test_load: \[a\](http\://b) \<img\> \| \@c" in shown.summary
    assert "````text\n[a](http://b) <img> | @c\n```\n# heading\n````" in shown.summary


@pytest.mark.parametrize(("name", "words"), [("", "found no results.json"), ("none", "No such file")])
def test_no_run_is_a_plain_error(tmp_path, capsys, name, words):
    assert main(["report", str(tmp_path / name), "--out", str(tmp_path)]) == 2
    assert words in capsys.readouterr().err


def test_the_check_that_met_a_crash_stands_apart_and_a_cut_is_said_at_the_top(report):
    case = result("failed", f"The server died.\n{CRASH.title}", fields={"cause": CRASH})
    later = str(NotJudged.after(RuntimeError("The server died."), "test_load"))
    case.checks.append(CheckResult(name="test_chat", outcome="error", message=later))
    shown = report(run_of(case, result("skipped", fields={"checks": []}, nz=1), ended=None))
    assert "Check test_load was running. The server died. Not run test_chat" in shown.words("failures")
    assert "during test_load" in shown.summary
    assert "shard-0 was cut short after 1 of 2 cases." in shown.top
    assert "shard-0 was cut short after 1 of 2 cases." in shown.summary.partition("###")[0]


@pytest.mark.parametrize(
    ("before", "now", "words"),
    [
        (result(nz=1), result("failed"), "1 newly red m"),
        (result("failed"), result("skipped"), "1 changed m failed in test_load → skipped"),
        (result("error"), result("failed"), "error in test_load → failed in test_load"),
        (result(), result("failed", fields={"waiver": "known"}), "passed → waived"),
        (result(), result(fields={"not_run": ["test_chat"]}), "passed → passed in part"),
        (result("failed"), result("failed", fields={"cause": CRASH}), "→ failed (Vector core exception)"),
        (result("failed"), result("failed"), "each ended as before"),
    ],
)
def test_every_change_of_outcome_is_named(report, before, now, words):
    assert words in report(run_of(now), previous=night(-1, before)).words("changes")


def test_a_score_that_passed_below_its_baseline_does_not_look_healthy(report):
    before, now, collapsed = result(nz=0), result(nz=0), result("failed", model="other")
    before.checks[1].scores, now.checks[1].scores = [score(0.79)], [score(0.77)]
    collapsed.checks[1].scores = [score(0, passed=False).model_copy(update={"interval": (-1.14, -0.86)})]
    shown = report(run_of(now, collapsed), previous=night(-1, before))
    words = shown.words("accuracy")
    assert "m 1 score ▼ 1 passed, but below the baseline" in words
    assert "0.770 0.800 ▼ -0.030 -0.050 to -0.010 -0.010" in words
    assert "-1.000 to -0.860" in words
    assert "| ▼ lower | m-nz0 |" in shown.summary


def test_speed_is_compared_only_between_cases_that_differ_in_one_axis(report):
    cases = []
    for graph, nz, value in [("eager", 0, 100), ("acl", 0, 150), ("acl", 1, 120), ("acl_full", 2, 900)]:
        cases.append(result(graph=graph, nz=nz))
        cases[-1].checks[1].speed = [figure(value, baseline=150 if graph == "acl" else None)]
    space = DeclaredAxes(matrix="demo", axes={"graph": ["eager", "acl", "acl_full"], "nz": [0, 1, 2]})
    shown = report(run_of(*cases, spaces=[space]))
    words = shown.words("speed")
    assert "graph acl against eager 1 pair +50% better nz 1 against 0 1 pair -20% worse m-acl-nz1" in words
    assert "✕ 120 25.0% worse than 150 · could see 5.0% m-eager-nz0 100 no baseline" in words
    row = "| ❌ | m-acl-nz1 | chat: output tokens a second | 120 | 150 (baseline) | +25.0% | 5.0% |"
    assert row in shown.summary
    assert "- graph acl against eager: output tokens a second +50%\n" in shown.summary


def test_what_a_case_left_out_or_did_not_prove_is_shown(report):
    gaps = {"left_out": {"test_waking": "needs a sleep level"}, "unproven": ["dispatch=mc2"]}
    shown = report(run_of(result(fields=gaps, nz=0), result(fields=gaps, nz=1)))
    assert "1 axis value unproven" in shown.top
    assert "Left out test_waking needs a sleep level Unproven dispatch=mc2" in shown.words("cases")
    for words in ("dispatch=mc2", "test_waking needs a sleep level"):
        assert f"{words} 2 cases m-nz0 m-nz1" in shown.words("untested")
        assert f"- {words} (2 cases)\n" in shown.summary


def test_the_summary_links_to_the_page_and_stays_within_the_limit_of_github(report):
    run = large_run(300)
    for number, case in enumerate(run.cases):
        case.outcome = "failed"
        case.cause = CRASH.model_copy(update={"title": f"{number} {'x' * 5000}", "text": "y" * 5000})
    shown = report(run, options=["--link=https://example.org/a_(b)"])
    assert "[The whole report, with the logs](<https://example.org/a_(b)>)" in shown.summary
    assert len(shown.summary.encode()) < 2**20


def test_only_files_of_the_run_are_copied_and_secrets_are_not(report, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    folder = tmp_path / "runs/shard-0/cases/m"
    (folder / "decode").mkdir(parents=True)
    (tmp_path / "private.log").write_text("private")
    (folder / "link.log").symlink_to(tmp_path / "private.log")
    (folder / "a.log").write_bytes(b"\x1b[31m<b>\xff hf_0123456789\n" + b"filler\n" * 20_060)
    (folder / "decode/server.log").write_text("filler\n" * 20_054 + f"{CRASH.text}\n")
    fields = {"log": "../../private.log", "cause": CRASH.model_copy(update={"line": 20_055})}
    shown = report(run_of(result("failed", fields=fields)))
    assert "Files decode/server.log:20055 a.log before" in shown.words("failures")
    logs = shown.path.with_name("logs")
    first, second = (page.read_text("utf-8") for page in sorted(logs.iterdir()))
    assert "<pre>\n&lt;b&gt;\ufffd ***\n" in first
    assert first.count("filler") == 20_060
    assert f'<mark id="cause">{CRASH.text}</mark>' in second

    (logs / "mine.html").touch()
    report(run_of(result()))
    assert [page.name for page in logs.iterdir()] == ["mine.html"]
