"""Simulated scores of a task's items, on which to try the accuracy gate."""

import random
from dataclasses import dataclass

import numpy


@dataclass(frozen=True)
class Setting:
    """A task, a model's accuracy on it, and a fault that lowers the accuracy by `drop`."""

    accuracy: float = 0.89
    flips: float = 0.04  # the share of items that differ between two healthy runs, at one sample each
    drop: float = 0.0
    items: int = 1319
    repeats: int | None = None  # None for greedy decoding


def draw_scores(setting: Setting, chance: random.Random) -> tuple[list[float], list[float]]:
    """Return each item's score in a baseline, and in a later run."""
    if setting.repeats:
        return _draw_sampled(setting, setting.repeats, chance)
    return _draw_greedy(setting, chance)


def _draw_greedy(setting: Setting, chance: random.Random) -> tuple[list[float], list[float]]:
    """Return scores of 0 or 1. The fault spoils right answers at random."""
    accuracy, half = setting.accuracy, setting.flips / 2
    flip_chance = {True: half / accuracy, False: half / (1 - accuracy)}
    baseline = [chance.random() < accuracy for _ in range(setting.items)]
    healthy = [right != (chance.random() < flip_chance[right]) for right in baseline]
    outcomes = [right and chance.random() >= setting.drop / accuracy for right in healthy]
    return list(map(float, baseline)), list(map(float, outcomes))


def _draw_sampled(setting: Setting, repeats: int, chance: random.Random) -> tuple[list[float], list[float]]:
    """Return means over repeats. Each item has its own chance of a right answer, from a beta law."""
    generator = numpy.random.default_rng(chance.getrandbits(64))
    accuracy = setting.accuracy
    concentration = setting.flips / (2 * accuracy * (1 - accuracy) - setting.flips)
    right = generator.beta(accuracy * concentration, (1 - accuracy) * concentration, setting.items)
    baseline = generator.binomial(repeats, right) / repeats
    outcomes = generator.binomial(repeats, right * (1 - setting.drop / accuracy)) / repeats
    return baseline.tolist(), outcomes.tolist()
