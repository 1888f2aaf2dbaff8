"""How often the report flags a drift, by simulation: python -m benchmarks.drift

Each report has 4 models of 5 cases, and each case 3 measures of speed. A case's noise is 1%, and each night
moves all cases of a model by another 1%. One case in ten is missing from a night.
"""

import math
import random
from collections.abc import Callable

from harness.results.trends import Measure, Series, Trend, flag_drifts

REPORTS = 2000  # of healthy runs; a tenth as many with a drift
MODELS, MEASURES, CASES = 4, 3, 5
NOISE = 0.01
SPEED = Measure("tokens a second", higher_is_better=True, speed=True)

Noise = Callable[[random.Random], float]


def normal(source: random.Random) -> float:
    return source.gauss(0, NOISE)


def slow_outliers(source: random.Random) -> float:
    """One value in ten is much slower, as on a disturbed host."""
    return normal(source) - 10 * NOISE * source.expovariate(1) * (source.random() < 0.1)


def series(source: random.Random, runs: int, noise: Noise, memory: float, falls: list[float]) -> Series:
    """Return a model's values. `memory` is the correlation of nights, and `falls` each case's total loss."""
    nights = [noise(source)]
    while len(nights) < runs:
        nights.append(memory * nights[-1] + math.sqrt(1 - memory**2) * noise(source))
    cases: Series = {}
    for number, fall in enumerate(falls):
        values = {}
        for run, night in enumerate(nights):
            if source.random() > 0.1:
                values[run] = number + night + noise(source) + math.log1p(-fall) * run / (runs - 1)
        cases[f"case{number}"] = values
    return cases


def flagged(
    runs: int, noise: Noise = normal, memory: float = 0, fall: float = 0, cases: int = CASES
) -> float:
    """Return the share of reports that flag the planted drift, or anything if there is none."""
    source = random.Random(runs)
    reports = REPORTS // 10 if fall else REPORTS
    count = 0
    for _ in range(reports):
        trends = []
        for number in range(MODELS * MEASURES):
            falls = [fall * (number == 0 and case < cases) for case in range(CASES)]
            trends.append(Trend(str(number), "", SPEED, series(source, runs, noise, memory, falls)))
        count += any(trend.drifts and (trend.model == "0" or not fall) for trend in flag_drifts(trends))
    return count / reports


def main() -> None:
    rows: dict[str, Callable[[int], float]] = {
        "No drift": flagged,
        "No drift, with slow outliers": lambda runs: flagged(runs, slow_outliers),
        "No drift, nights correlated by 0.5": lambda runs: flagged(runs, memory=0.5),
        "A model loses 3%": lambda runs: flagged(runs, fall=0.03),
        "A model loses 5%": lambda runs: flagged(runs, fall=0.05),
        "A model loses 10%": lambda runs: flagged(runs, fall=0.1),
        "One case loses 10%": lambda runs: flagged(runs, fall=0.1, cases=1),
    }
    print("| Reports with a flag | 8 runs | 15 runs | 31 runs |\n|---|---|---|---|")
    for name, share in rows.items():
        print(f"| {name} | " + " | ".join(f"{share(runs):.1%}" for runs in (8, 15, 31)) + " |", flush=True)


if __name__ == "__main__":
    main()
