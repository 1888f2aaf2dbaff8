"""Runs the real gate on made-up times, or on times that real servers gave."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.speed.real import UPSTREAM_THRESHOLD
from harness.services.deployment import MAIN
from harness.speed.builds import OTHER
from harness.speed.gate import compare_launches
from harness.speed.load import Round
from harness.speed.race import Alternation

# The seconds of one round. They are assumed, for a model that decodes a token in about 15 ms.
_SECONDS = {
    Round("prefill", 1, 1024, 1): 0.08,
    Round("prefill", 4, 1024, 1): 0.3,
    Round("decode", 1, 2, 16): 0.22,
    Round("decode", 4, 2, 16): 0.24,
    Round("decode", 16, 2, 16): 0.28,
    Round("decode", 64, 2, 16): 0.4,
}

_STRETCH = 60  # rounds

Entry = dict[str, Any]


@dataclass(frozen=True)
class Host:
    """A quiet host. All are shares of a time."""

    noise: float = 0.01  # the standard deviation of one round
    launches: float = 0.0  # likewise, of all the rounds of one launch
    slow_card: float = 0.0


def _run(alternation: Alternation, time_round: Callable[[str, Round, int], float]) -> Entry:
    while not alternation.finished:
        alternation.run_placement(time_round)
    return {"verdict": alternation.gate.decide(), "seconds": alternation.spent}


def side_by_side(host: Host, slowdown: float, size: float, seconds: float, chance: random.Random) -> Entry:
    alternation = Alternation(list(_SECONDS), size, seconds)
    luck = {(each, launch): chance.gauss(0, host.launches) for each in (MAIN, OTHER) for launch in range(4)}
    slow_placement = chance.randrange(2)

    def time_round(service: str, work: Round, seed: int) -> float:
        factor = math.exp(chance.gauss(0, host.noise) + luck[service, alternation.placements])
        if (alternation.placement == slow_placement) == (service == MAIN):
            factor *= 1 + host.slow_card
        return _SECONDS[work] * factor * (1 + slowdown * (service == MAIN))

    entry = _run(alternation, time_round)
    baseline, ours = (time_round(service, next(iter(_SECONDS)), 0) for service in (OTHER, MAIN))
    return entry | {"upstream fails": baseline / ours < UPSTREAM_THRESHOLD}


def in_turn(host: Host, slowdown: float, size: float, chance: random.Random) -> Entry:
    """Return the verdict of one or two blocks of launches in the order ABBA."""
    times: dict[tuple[str, Round], list[float]] = {}
    verdict = "undecided"
    for _ in range(2):
        for service in (OTHER, MAIN, MAIN, OTHER):
            luck = chance.gauss(0, host.launches)
            for work, usual in _SECONDS.items():
                factor = math.exp(luck + chance.gauss(0, host.noise / math.sqrt(15)))  # a launch's rounds
                times.setdefault((service, work), []).append(
                    usual * factor * (1 + slowdown * (service == MAIN))
                )
        verdicts = {compare_launches(times[MAIN, work], times[OTHER, work]).decide(size) for work in _SECONDS}
        verdict = min(verdicts, key=("failed", "undecided", "passed").index)
        if verdict != "undecided":
            break
    return {"verdict": verdict}


def replay(
    rounds: Sequence[Entry], slowdown: float, size: float, seconds: float, chance: random.Random
) -> Entry:
    """Return the verdict on rounds drawn from those of equal servers, with our times multiplied.

    They are drawn in stretches, which keeps the host's slow spells. Any round may stand for any workload.
    """
    works = []
    for name in dict.fromkeys(entry["work"] for entry in rounds):
        phase, _, batch = name.partition(", batch of ")
        works.append(Round(phase, int(batch), 0, 0))
    alternation = Alternation(works, size, seconds)
    drawn: list[dict[str, float]] = []

    def time_round(service: str, work: Round, seed: int) -> float:
        if seed == len(drawn):
            # Either side may be ours, or the chance difference of this one sample would be in every run.
            ours, theirs = chance.sample([MAIN, OTHER], 2)
            start = chance.randrange(len(rounds))
            for entry in rounds[start : start + _STRETCH]:
                drawn.append({MAIN: entry[ours] * (1 + slowdown), OTHER: entry[theirs]})
        return drawn[seed][service]

    return _run(alternation, time_round)
