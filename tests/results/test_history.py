import itertools
import math
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.results import drift, history
from tests.results.runs import CRASH, figure, night, result, score, week

LOST_RUNNER = {"cause": CRASH.model_copy(update={"kind": "infrastructure"})}


def test_a_week_shows_the_drift_the_flaky_case_and_when_a_case_broke(report):
    *earlier, tonight = week()
    shown = report(tonight, history=earlier)
    good, bad = (run.versions["vllm-ascend commit"] for run in earlier[5:])
    for text in (shown.words("failures"), shown.summary):
        assert f"UTC. Then: vllm-ascend commit {good} → {bad}" in text
    assert shown.words("flaky").endswith("moe-tp2-acl-nz1 red in 2 of 8 runs ✕ ✕")
    assert "moe-tp2-acl-nz1 on a2 0.23.0: red in 2 of 8 runs" in shown.summary
    assert "slower" not in shown.words("speed")
    assert "dense, chat: output tokens a second</a>, -7." in shown.top
    assert shown.summary.count("**Drift:** dense") == shown.summary.count("Drift") == 2


@pytest.mark.parametrize(
    ("outcomes", "builds", "flaky"),
    [
        ("pfp", "aaa", True),
        ("pfp", "abc", False),  # broken, then fixed
        ("fpf", "abc", True),
        ("ppff", "aaaa", False),
        ("plplp", "aaaaa", False),
    ],
)
def test_which_cases_are_flaky(report, outcomes, builds, flaky):
    cases = {"p": result(), "f": result("failed"), "l": result("error", fields=LOST_RUNNER)}
    runs = []
    for day, (outcome, build) in enumerate(zip(outcomes, builds, strict=True)):
        runs.append(night(day, cases[outcome], versions={"fingerprint": build}, release=f"0.23.1.dev{day}"))
    assert ("flaky" in report(runs[-1], history=runs[:-1]).top) == flaky


def test_runs_of_another_release_or_chip_between_are_not_the_history(report):
    old = [night(day, result("failed"), release="0.11.0") for day in (1, 3)]
    earlier = [night(0, result()), night(2, result()), *old, night(4, result("failed"), soc="a3")]
    shown = report(night(5, result()), history=earlier)
    assert shown.words("changes").endswith("each ended as before.")
    assert "flaky" not in shown.top


def measured(*, speed=None, accuracy=None, **axes):
    case = result(**axes)
    case.checks[1].speed = [figure(speed)] if speed else []
    case.checks[1].scores = [score(accuracy)] if accuracy else []
    return case


@pytest.mark.parametrize(
    ("cases_of_day", "drifts"),
    [
        (lambda day: [measured(accuracy=0.8 - day / 500)], "m on a2 0.23.0, gsm8k"),
        (lambda day: [measured(speed=100 + day, accuracy=0.8 + day / 500)], None),
        (lambda day: [measured(speed=100 - day / 100)], None),  # steady, but too small to matter
        (lambda day: [measured(speed=100 if day < 7 else 50)], None),  # one night is for the gate
        (lambda day: [measured(speed=100 / (nz + 1), nz=nz) for nz in range(day + 1)], None),
        (lambda day: [measured(speed=100 - day, nz=0), measured(speed=100 + day, nz=1)], "m-nz0 on"),
    ],
)
def test_what_counts_as_a_drift(report, cases_of_day, drifts):
    runs = [night(day, *cases_of_day(day)) for day in range(8)]
    summary = report(runs[-1], history=runs[:-1]).summary
    assert summary.count("Drift") == bool(drifts)
    assert not drifts or f"**Drift:** {drifts}" in summary


def test_too_few_runs_are_not_called_steady(report):
    runs = [night(day, measured(speed=100 - 5 * day)) for day in range(3)]
    assert "that takes at least 6." in report(runs[-1], history=runs[:-1]).words("trends")


@pytest.mark.parametrize("values", [(1, 2, 3, 4, 5), (1, 1, 2, 3, 3, 3), (7, 7, 7)])
def test_the_chance_of_a_fall_is_exact(values):
    rises = {}
    for order in set(itertools.permutations(values)):
        rises[order] = sum(a < b for a, b in itertools.combinations(order, 2))
    for order, count in rises.items():
        share = sum(other <= count for other in rises.values()) / len(rises)
        assert math.isclose(drift.chance_of_fall(order), share)


def test_the_history_keeps_the_newest_runs_and_counts_each_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(history, "MOST_RUNS", 3)
    night(-1, result()).save(Path("kept/mine"))
    for day, earlier in [(0, "1 earlier run"), (0, "1 earlier run"), (1, "2"), (2, "3"), (3, "3")]:
        night(day, result()).save(Path("tonight"))
        assert main(["report", "tonight", "--history=kept", "--save-history"]) == 0
        assert f"with {earlier}" in capsys.readouterr().out
    names = sorted(folder.name[:14] for folder in Path("kept").iterdir())
    assert names == ["mine", "saved-20231115", "saved-20231116", "saved-20231117"]

    Path("kept/mine/results.json").write_text("{")
    assert main(["report", "tonight", "--history=kept"]) == 0
    assert "An earlier run was left out of the history" in Path("report/summary.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("runs/a --save-history", "needs --history"),
        ("runs --history=runs/kept", "would count as this one"),
        ("runs/a --history=runs/b", "use --previous"),
    ],
)
def test_a_history_that_would_mislead_is_refused(tmp_path, monkeypatch, capsys, words, error):
    monkeypatch.chdir(tmp_path)
    for day, name in enumerate("ab"):
        night(day, result()).save(Path("runs", name))
    assert main(["report", *words.split()]) == 2
    assert error in capsys.readouterr().err
