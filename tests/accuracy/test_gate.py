import itertools
import math
import random
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import numpy
import pytest

import harness
from harness.accuracy.gate import _WORSE_WEIGHTS, FALSE_ALARMS, Gate, Power, shuffled
from harness.matrix.tasks import DEFAULT_DROP
from harness.testing.scores import Setting, draw_scores


def simulate(setting, runs):
    """Return the share of runs that failed, and how many items a run used on average."""
    chance, verdicts = random.Random(0), []
    for _ in range(runs):
        baseline, outcomes = draw_scores(setting, chance)
        verdicts.append(Gate(dict(enumerate(baseline)), DEFAULT_DROP).run(outcomes))
    failed = fmean(not verdict.passed for verdict in verdicts)
    return SimpleNamespace(failed=failed, items=fmean(verdict.items_used for verdict in verdicts))


def test_healthy_runs_pass_early():
    result = simulate(Setting(), runs=200)
    assert result.failed == 0
    assert result.items < 400


@pytest.mark.parametrize(("drop", "caught"), [(0.03, 0.7), (0.04, 0.93)])
def test_small_drops_are_caught(drop, caught):
    assert simulate(Setting(drop=drop), runs=150).failed >= caught


def test_a_large_drop_fails_within_100_items():
    result = simulate(Setting(drop=0.3), runs=50)
    assert result.failed == 1
    assert result.items < 100


def test_a_better_score_passes():
    verdict = harness.judge([0, 1] * 500, [1] * 1000)
    assert verdict.passed
    assert verdict.score == 1
    assert verdict.gained == round(verdict.items_used * (1 - verdict.baseline))


def test_sorted_input_neither_hides_a_drop_nor_feigns_one():
    assert not harness.judge([1] * 1000, [1] * 800 + [0] * 200).passed
    assert harness.judge([1] * 970 + [0] * 30, [0] * 30 + [1] * 970).passed


def test_partial_credit_counts():
    assert not harness.judge([0.8] * 1000, [0.7] * 1000).passed
    assert harness.judge(numpy.full(1000, 0.8), numpy.ones(1000, dtype=bool)).passed


def test_a_collapse_fails_even_a_very_small_task():
    assert not harness.judge([1] * 5, [0] * 5).passed
    assert not harness.judge([1] * 30, [1] * 18 + [0] * 12).passed
    assert simulate(Setting(items=30, flips=0.08), runs=500).failed == 0


def test_a_verdict_admits_what_it_could_not_see():
    assert harness.judge([1] * 5, [1] * 5).smallest_drop is None
    assert harness.judge([1] * 30, [1] * 30).smallest_drop > 0.4
    assert harness.judge([1] * 5000, [1] * 5000, drop=0.05).smallest_drop == 0.05


def test_the_smallest_drop_is_one_that_the_gate_mostly_catches():
    drop = Power(300, noise=0.04).smallest_drop()
    assert simulate(Setting(items=300, drop=drop), runs=200).failed >= 0.7
    assert simulate(Setting(items=300, drop=drop / 2), runs=200).failed < 0.5


def test_the_order_is_the_same_everywhere():
    assert shuffled(8) == (2, 7, 1, 5, 6, 3, 4, 0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([1, 0], [1]), "baseline has 2 items and outcomes 1"),
        (([], []), "baseline is empty"),
        (([1, 1], [1, math.nan]), r"outcomes\[1\] is nan"),
        (([1, 89], [1, 1]), r"baseline\[1\] is 89; each score must be a number from 0 to 1"),
        (([1], [None]), r"outcomes\[0\] is None"),
        (([1], ["1"]), r"outcomes\[0\] is '1'"),
        (([0] * 1000, [0] * 1000), "baseline scores 0 of 1000, which is too low to fall"),
        (([1] * 13 + [0] * 1306, [0] * 1319), "too low to fall"),
        (([1], [1], 3), "drop is 3"),
    ],
)
def test_bad_input_is_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        harness.judge(*arguments)


@pytest.mark.parametrize(("right", "items"), [(7, 30), (10, 50), (13, 100)])
def test_a_low_score_that_falls_to_nothing_fails(right, items):
    assert not harness.judge([1] * right + [0] * (items - right), [0] * items).passed


def test_the_exact_test_decides_when_the_items_run_out():
    assert not harness.judge([1] * 22 + [0] * 8, [1] * 12 + [0] * 18).passed  # a chance of 1 in 1,024
    assert harness.judge([1] * 22 + [0] * 8, [1] * 13 + [0] * 17).passed  # 1 in 512
    assert not harness.judge([0.75] * 30, [0.7] * 30).passed


def fails(changes):
    gate = Gate(dict.fromkeys(range(len(changes)), 0.5), drop=1e-9)
    return not gate.run([0.5 + change for change in changes]).passed


def test_both_tests_together_keep_the_bound_on_false_alarms():
    """Count every way in which 30 flips can fail, early or at the end."""
    flips, failing = 30, 0
    counts = {0: 1}  # gains so far -> how many orders have not failed yet
    for step in range(1, flips + 1):
        following = {}
        for gains, gain in itertools.product(counts, (0, 1)):
            now = gains + gain
            evidence = sum(w * (1 + r) ** (step - now) * (1 - r) ** now for r, w in _WORSE_WEIGHTS.items())
            if evidence >= 1 / FALSE_ALARMS:
                failing += counts[gains] * 2 ** (flips - step)
            else:
                following[now] = following.get(now, 0) + counts[gains]
        counts = following
    early = failing
    for gains, count in counts.items():
        gate = Gate({index: float(index >= gains) for index in range(flips)} | {flips: 1.0}, drop=0.03)
        for index in range(flips):  # gains first, so that it cannot fail early
            gate.add(index, float(index < gains))
        gate.add(flips, 1.0)
        failing += count * (not gate.verdict().passed)
    assert 0 < early < failing <= FALSE_ALARMS * 2**flips


def test_the_bound_holds_for_partial_credit():
    sizes = [0.05, 0.1, 0.1, 0.2, 0.2, 0.25, 0.3, 0.3, 0.4, 0.45, 0.45]
    runs = list(itertools.product(*((size, -size) for size in sizes)))
    assert 0 < sum(map(fails, runs)) <= FALSE_ALARMS * len(runs)


def test_the_repeats_that_a_sampled_task_is_told_to_use_are_enough():
    repeats = Power(198, noise=0.2, score=0.6).repeats_to_see(0.05)
    setting = Setting(accuracy=0.6, flips=0.2, drop=0.05, items=198, repeats=repeats)
    assert simulate(setting, runs=40).failed >= 0.7
    assert simulate(replace(setting, repeats=1), runs=40).failed < 0.3
