import html
import json
import os
import re
import shutil
import subprocess

import pytest

from harness.cli.main import main
from harness.results.record import CheckResult, DeclaredAxes
from tests.results.runs import CRASH, START, large_run, result, run_of, score

MARKUP = "<img src=x onerror=\"document.title='ran'\"></pre><script>document.title='ran'</script>"


@pytest.fixture
def report(tmp_path, capsys):
    def render(*runs, previous=None):
        for number, run in enumerate(runs):
            run.save(tmp_path / "runs" / f"shard-{number}")
        words = ["report", str(tmp_path / "runs"), "--out", str(tmp_path), "--json"]
        if previous:
            previous.save(tmp_path / "previous")
            words += ["--previous", str(tmp_path / "previous")]
        assert main(words) == 0
        return Report(tmp_path, json.loads(capsys.readouterr().out)["green"])

    return render


class Report:
    def __init__(self, folder, green):
        self.green = green
        self.path = folder / "index.html"
        self.page = self.path.read_text(encoding="utf-8")
        self.summary = (folder / "summary.md").read_text(encoding="utf-8")

    def words(self, section):
        markup = re.search(rf'<section id="{section}">(.*?)</section>', self.page, re.S)[1]
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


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
    assert words.startswith("Failures 2 causes Vector core exception product 2 cases Remedy Read the plog.")
    assert "All have EP sleep 2 Cases" in words
    assert "before RuntimeError: error code:507035 after Reproduce pytest --case m-dp2_ep-sleep2" in words
    assert "shard-1/cases/a/server.log:55" in words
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
    assert "test_load: wrong known 1 case Waived an old bug" in shown.words("failures")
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
    shown = report(run_of(good, bad))
    assert "items m-nz1 gsm8k exact_match ✕ 0.700 0.800 -0.120 to -0.080 200 of 1319" in shown.words(
        "accuracy"
    )
    assert "2 cards, 50% busy over 60 s" in shown.words("cards")
    assert shown.page.count("left:50.00%;width:50.00%") == 2


def test_text_stays_text_in_the_summary(report):
    shown = report(run_of(result("failed", "[a](http://b) <img> | @c\n```\n# heading")))
    assert r"### test_load: \[a\](http\://b) \<img\> \| \@c" in shown.summary
    assert "````text\n[a](http://b) <img> | @c\n```\n# heading\n````" in shown.summary


@pytest.mark.parametrize(("name", "words"), [("", "found no results.json"), ("none", "No such file")])
def test_no_run_is_a_plain_error(tmp_path, capsys, name, words):
    assert main(["report", str(tmp_path / name), "--out", str(tmp_path)]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_in_a_browser_text_stays_text_and_a_link_opens_its_case(report, tmp_path):
    run = large_run(2000)
    cause = CRASH.model_copy(update={"title": MARKUP, "text": MARKUP, "context": [MARKUP]})
    run.cases += [result("failed", MARKUP, model=MARKUP), result("failed", fields={"cause": cause})]
    shown = report(run)
    assert len(shown.summary.encode()) < 2**20
    assert not re.findall(r'(?:href|src)="(?!#)', shown.page)
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--dump-dom", f"{shown.path.as_uri()}#c1500"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>290 of 2,002 cases did not pass" in dom
    assert dom.count('<details class="case"') == 2002
    assert re.findall(r'<details class="case" open="">.*?<div id="(\w+)"', dom, re.S) == ["c1500"]
    assert not re.findall(r"<(?:img|script)", re.sub(r'="[^"]*"', "", dom))
    assert "&lt;script&gt;document.title" in dom
