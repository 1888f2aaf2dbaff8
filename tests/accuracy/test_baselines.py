import shutil
from pathlib import Path

import pytest
import yaml

from harness.accuracy.baselines import Baseline, Key, Metric, read_baseline
from harness.accuracy.lint import findings
from harness.cli.main import main
from harness.errors import HarnessError, InputError
from harness.references import recorded
from harness.references.data import Reference
from harness.results.record import CaseResult, CheckResult, Run, case_folder


@pytest.fixture
def record(bench):
    """A run with a case for each given count of wrong answers."""

    def record(*counts, **task):
        run = Run(backend="cpu", recording=True, started=0, ended=1)
        for count in counts:
            server = bench.server(limit=40, **task)
            server.is_wrong = lambda number, count=count: number < count
            check = CheckResult(
                name="test_accuracy", outcome="passed", scores=bench.check(server, recording=True)
            )
            run.cases.append(CaseResult(id=server.folder.name, outcome="passed", axes={}, checks=[check]))
        return run

    return record


@pytest.fixture
def accept(bench, capsys):
    def accept(run, *options):
        run.save(bench.folder / "run")
        code = main(
            ["baseline", "accept", str(bench.folder / "run"), f"--baselines={bench.baselines}", *options]
        )
        return code, "".join(capsys.readouterr())

    return accept


def test_accept_shows_old_against_new_and_lowers_only_when_told(bench, record, accept):
    code, text = accept(record(4))
    (file,) = bench.baselines.rglob("*.yaml")
    assert code == 0
    assert f"exact_match,digits: none -> 0.9000\nwrote {file}" in text
    assert "0.9000 -> 0.9500 (0 lost, 2 gained)" in accept(record(2))[1]

    before, lower = file.read_bytes(), record(3)
    code, text = accept(lower)
    assert (code, file.read_bytes()) == (2, before)
    assert "0.9500 -> 0.9250 (1 lost, 0 gained)" in text
    assert "add --allow-lower" in text
    assert accept(lower, "--allow-lower")[0] == 0
    assert bench.check(bench.server(limit=40))[0].baseline == 0.925


def test_going_below_a_published_score_is_lowering_too(record, accept):
    code, text = accept(record(8, published={"scores": {"exact_match,digits": 0.9}, "source": "a paper"}))
    assert code == 2
    assert "0.9000 (published) -> 0.8000" in text


@pytest.mark.parametrize(
    ("of_run", "of_case", "words"),
    [
        ({"recording": False}, {}, "not made with --record"),
        ({"ended": None}, {}, "cut short"),
        ({}, {"not_run": ["test_label"]}, "partial: m0 did not run test_label"),
        (
            {},
            {"outcome": "failed", "checks": [CheckResult(name="test_label", outcome="failed")]},
            "pass test_label",
        ),
        ({}, {"checks": []}, "recorded nothing"),
    ],
)
def test_accept_refuses_a_run_that_proves_too_little(bench, record, accept, of_run, of_case, words):
    run = record(4).model_copy(update=of_run)
    run.cases[0] = run.cases[0].model_copy(update=of_case)
    code, text = accept(run)
    assert code == 2
    assert words in text
    assert not bench.baselines.exists()


def test_cases_that_share_a_baseline_must_agree(record, accept):
    assert "m0 and m1 would share a baseline, but disagree" in accept(record(25, 0))[1]
    assert accept(record(4, 5))[1].count("wrote") == 1


def test_a_baseline_saved_on_windows_reads_the_same(bench):
    file = bench.adopt(limit=60)
    clean = read_baseline(file)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert read_baseline(file) == clean


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("format: 1", "format: 2", ":1: the baseline has format 2"),
        ("score: 0.9", "score: 0.5", r":\d+: .*the score 0.5 is not the mean of its items"),
        ("0 1 1", "0 x 1", r":\d+: items: 'x' is not a score from 0 to 1"),
        ("metrics:", "<<<<<<< HEAD\nmetrics:", r":\d+: not valid YAML"),
    ],
)
def test_a_damaged_baseline_is_refused_with_its_line(bench, old, new, words):
    file = bench.adopt(limit=20)
    file.write_text(file.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=words):
        read_baseline(file)


def test_lint_finds_a_task_too_small_for_its_drop(bench):
    with pytest.raises(HarnessError, match="--baselines: there is no folder"):
        findings(bench.matrix(), bench.baselines)
    bench.baselines.mkdir()

    def messages(**task):
        return [finding.message for finding in findings(bench.matrix(**task), bench.baselines)]

    assert messages() == []
    assert messages(published={"scores": {"acc,none": 0.9}, "source": "a paper", "items": 1319}) == []
    assert messages(limit=8) == ["say has 8 items, too few to see a drop of 0.03. Use more."]
    assert messages(limit=200) == [
        "say has 200 items, too few to see a drop of 0.03. "
        "Use more, or set `drop: 0.093`, the least that it can see."
    ]
    assert messages(limit=200, drop=0.093) == []
    bench.adopt()
    assert "say has 300 items" in messages()[0]


def test_accept_refuses_a_baseline_too_low_to_fall(bench, record, accept):
    code, text = accept(record(40), "--allow-lower")
    assert code == 2
    assert "too low to fall (exact_match,digits 0.0000)" in text
    assert not bench.baselines.exists()


def test_accept_writes_nothing_if_a_reference_differs(bench, record, accept):
    def run_with(logprob, wrong):
        run = record(wrong)
        logprobs = dict.fromkeys(range(1, 40), logprob)
        reference = Reference(
            format=1, source="a test", noise=0.01, tokens=list(range(40)), logprobs=logprobs, samples=[]
        )
        recorded.offer(bench.server().case, reference, case_folder(bench.folder / "run", run.cases[0].id))
        return run

    def files():
        return {file: file.read_bytes() for file in bench.baselines.rglob("*.*")}

    assert "none -> a first reference" in accept(run_with(-1.0, wrong=4))[1]
    before, broken = files(), run_with(-5.0, wrong=2)
    code, text = accept(broken)
    assert (code, files()) == (2, before)
    assert "logprobs differ from the old reference" in text
    assert accept(broken, "--allow-lower")[1].count("wrote") == 2
    assert not set(files().values()) & set(before.values())


def test_a_very_large_baseline_reads_back(tmp_path):
    metric = Metric(score=0.123456, items=[0.123456] * 14_042)
    key = Key(model="m", task="t", settings={"num_fewshot": 5}, precision="bfloat16", chip="a2")
    metrics = {f"f{number},none": metric for number in range(8)}
    baseline = Baseline(format=1, key=key, prompts="0123", tokenizer="1e5", metrics=metrics)
    baseline.save(tmp_path / "large.yaml")
    assert (tmp_path / "large.yaml").stat().st_size > 1_000_000
    assert read_baseline(tmp_path / "large.yaml") == baseline


def test_a_baseline_of_the_first_release_opens_whole_and_still_gates(bench, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "compatibility/0.1.0/baselines", bench.baselines)
    (file,) = bench.baselines.rglob("*.yaml")
    read_baseline(file).save(tmp_path / "again.yaml")
    assert yaml.safe_load((tmp_path / "again.yaml").read_text()) == yaml.safe_load(file.read_text())

    server = bench.server(name="everything", limit=20)
    assert [score.against for score in bench.check(server) if score.passed] == ["baseline"] * 3
    server.is_wrong = lambda number: True
    with pytest.raises(AssertionError, match="Accuracy dropped"):
        bench.check(server)
