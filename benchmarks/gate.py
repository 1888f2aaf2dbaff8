"""Simulates the accuracy gate beside two other projects' rules: `python -m benchmarks.gate`."""

import argparse
import math
import random
from dataclasses import dataclass
from statistics import NormalDist, fmean

from harness.accuracy.gate import Gate
from harness.matrix.tasks import DEFAULT_DROP
from harness.testing.scores import Setting, draw_scores


@dataclass(frozen=True)
class Result:
    failed: float  # the share of runs
    items: float  # used on average
    items_99: int  # used by at most one run in a hundred


def within_five_percent(reference: float, score: float) -> bool:
    """Apply vllm-ascend's rule, from tests/e2e/models/test_lm_eval_correctness.py."""
    return abs(score - reference) <= 0.05 * reference


def above_unpaired_threshold(reference: float, score: float, items: int) -> bool:
    """Apply TensorRT-LLM's rule (accuracy/accuracy_core.py), with its alpha 0.05 and sigma 50."""
    return score >= reference + NormalDist().inv_cdf(0.05) * math.sqrt(2 * 0.5**2 / items)


def simulate(setting: Setting, runs: int) -> dict[str, Result]:
    """Return each rule's result."""
    chance = random.Random(0)
    verdicts: dict[str, list[tuple[bool, int]]] = {"paired": [], "vllm-ascend": [], "TensorRT-LLM": []}
    for _ in range(runs):
        baseline, outcomes = draw_scores(setting, chance)
        reference, score, items = fmean(baseline), fmean(outcomes), setting.items
        verdict = Gate(dict(enumerate(baseline)), DEFAULT_DROP).run(outcomes)
        verdicts["paired"].append((verdict.passed, verdict.items_used))
        verdicts["vllm-ascend"].append((within_five_percent(reference, score), items))
        verdicts["TensorRT-LLM"].append((above_unpaired_threshold(reference, score, items), items))
    results = {}
    for rule, each in verdicts.items():
        used = sorted(items for _, items in each)
        results[rule] = Result(fmean(not passed for passed, _ in each), fmean(used), used[runs * 99 // 100])
    return results


def table_rows() -> list[Setting]:
    rows = []
    for accuracy, flips in ((0.89, 0.04), (0.89, 0.02), (0.89, 0.08), (0.38, 0.04)):
        rows += [Setting(accuracy, flips, drop) for drop in (0, 0.03, 0.04, 0.3)]
    # The sizes of AIME and GPQA Diamond.
    rows += [Setting(0.75, 0.04, drop, 30) for drop in (0, 0.25, 0.5)]
    rows += [Setting(0.6, 0.04, drop, 198) for drop in (0, 0.1, 0.25)]
    for repeats in (1, 64):
        rows += [Setting(0.75, 0.2, drop, 30, repeats) for drop in (0, 0.1, 0.25)]
    for repeats in (1, 8):
        rows += [Setting(0.6, 0.2, drop, 198, repeats) for drop in (0, 0.05, 0.1)]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="for each row; five times as many if healthy")
    runs = parser.parse_args().runs
    headings = ["Items", "Decoding", "Accuracy", "Flips", "Drop", "Ours fails", "Items used: mean, 99%"]
    headings += ["vllm-ascend fails", "TensorRT-LLM fails"]
    print(f"| {' | '.join(headings)} |")
    print("|---" * len(headings) + "|")
    for setting in table_rows():
        ours, *peers = simulate(setting, runs if setting.drop else 5 * runs).values()
        cells = [f"{setting.items:,}", f"sampled x {setting.repeats}" if setting.repeats else "greedy"]
        cells += [f"{setting.accuracy:.0%}", f"{setting.flips:.0%}", f"{setting.drop * 100:.0f}"]
        cells += [f"{ours.failed:.2%}", f"{ours.items:.0f}, {ours.items_99}"]
        cells += [f"{peer.failed:.2%}" for peer in peers]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
