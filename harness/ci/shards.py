"""Splits a selection of cases into jobs for the runner pools."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from harness.ci.commits import builds_checkout, pool_options
from harness.ci.pools import Pool
from harness.engines.detect import open_engine
from harness.engines.engine import Engine
from harness.engines.launch import node_count
from harness.errors import HarnessError
from harness.matrix.case import Case, Matrix
from harness.planning.planner import Planner
from harness.results.merged import grouped
from harness.results.record import Run
from harness.results.verdict import full_durations

MAX_JOBS = 256  # GitHub's limit for one job matrix
_WORTH_A_JOB_SECONDS = 20 * 60  # each job pulls an image and installs the harness

# The cases that are wanted, of those that a planner can run on a pool.
Select = Callable[[Planner, Pool], list[Case]]


@dataclass(frozen=True)
class Shard:
    name: str
    pool_name: str
    pool: Pool
    planner: Planner
    cases: list[Case]
    seconds: float  # an estimate


def split(
    matrices: Sequence[Matrix], pools: Mapping[str, Pool], select: Select, earlier: Sequence[Run]
) -> list[Shard]:
    """Each selected case once for each chip and release that can run it."""
    planners: dict[str, Planner] = {}
    cases: dict[str, list[Case]] = {name: [] for name in pools}
    too_wide: list[Case] = []
    for engine, names in _targets(pools):
        most = max(_most_cards(pools[name]) for name in names)
        planner = Planner(matrices, engine, most)
        planners |= dict.fromkeys(names, planner)
        names.sort(key=lambda name: (pools[name].cards, name))
        for case in select(planner, pools[names[0]]):
            home = next((name for name in names if _fits(case, pools[name])), None)
            (cases[home] if home else too_wide).append(case)
        wider = [m for m in matrices if any(v.parsed.cards > most for v in m.axes.get("parallel", ()))]
        unlimited = select(Planner(wider, engine, None), pools[names[0]])
        too_wide += [case for case in unlimited if not any(_fits(case, pools[name]) for name in names)]
    for case in too_wide:
        if not any(_fits(case, pools[name]) and planners[name].vary(case, {}) for name in pools):
            raise HarnessError(
                f"no pool can run {case.id}, which needs {case.cards} cards. "
                f"Add a pool for this tier, or take the case out of it in {case.matrix.path}."
            )

    seconds = {name: _durations(cases[name], planners[name], earlier) for name in pools}
    counts = _job_counts({name: pool for name, pool in pools.items() if cases[name]}, seconds)
    shards = []
    for name, count in counts.items():
        for number, part in enumerate(_balance(seconds[name], count), 1):
            span = _span(part, pools[name], seconds[name])
            shards.append(Shard(f"{name}-{number}", name, pools[name], planners[name], part, span))
    return shards


def refuse_unserved(matrices: Sequence[Matrix], pools: Mapping[str, Pool]) -> None:
    """A matrix for a chip or release that no pool has would otherwise drop out of every run."""
    planners = [Planner(matrices, engine, None) for engine, _ in _targets(pools)]
    for matrix in planners[0].spaces:
        if _is_for_emulator(matrix):
            continue
        if not any(planner.spaces[matrix].simplest({}, or_refused=True) for planner in planners):
            raise HarnessError(
                f"no pool has a chip and release that can run {matrix.path}. Add one, or remove the matrix."
            )


def _is_for_emulator(matrix: Matrix) -> bool:
    """Return whether no NPU takes any of its models. It runs with --emulate, and needs no pool."""
    return matrix.backend == "ascend" and all(value.parsed.generated for value in matrix.axes["model"])


def _targets(pools: Mapping[str, Pool]) -> list[tuple[Engine, list[str]]]:
    """Each chip and release, with the names of its pools."""
    targets = grouped(pools, lambda name: (pool_options(pools[name]), builds_checkout(pools[name])))
    return [(open_engine(options), names) for (options, _), names in targets.items()]


def _most_cards(pool: Pool) -> int:
    return pool.cards * (pool.cluster.hosts if pool.cluster else 1)


def _fits(case: Case, pool: Pool) -> bool:
    if pool.cluster:
        return case.cards > pool.cards and node_count(case.parallel, pool.cards) <= pool.cluster.hosts
    return case.cards <= pool.cards


def _durations(cases: Sequence[Case], planner: Planner, earlier: Sequence[Run]) -> dict[Case, float]:
    """Return each case's seconds in an earlier run on this chip, or else an estimate."""
    recorded: dict[str, float] = {}
    for run in earlier:
        if run.soc == planner.engine.platform.chip:
            recorded |= full_durations(run)
    return {case: recorded.get(case.id) or planner.engine.estimate_seconds(case) for case in cases}


def _span(cases: Sequence[Case], pool: Pool, seconds: Mapping[Case, float]) -> float:
    """How long these cases keep one runner busy, side by side."""
    work = sum(seconds[case] * min(case.cards, pool.cards) for case in cases) / pool.cards
    return max(work, *(seconds[case] for case in cases))


def _job_counts(pools: Mapping[str, Pool], seconds: Mapping[str, Mapping[Case, float]]) -> dict[str, int]:
    counts = {}
    for name, pool in pools.items():
        cases = list(seconds[name])
        worthwhile = max(1, int(_span(cases, pool, seconds[name]) / _WORTH_A_JOB_SECONDS))
        counts[name] = len(cases) if pool.cluster else min(pool.jobs, len(cases), worthwhile)
    while sum(counts.values()) > MAX_JOBS:
        divisible = [name for name in counts if counts[name] > 1 and not pools[name].cluster]
        if not divisible:
            raise HarnessError(
                f"this needs {sum(counts.values())} jobs, and GitHub allows {MAX_JOBS}. "
                "Each pool takes one, and so does each case that spans hosts."
            )
        counts[max(divisible, key=counts.__getitem__)] -= 1
    return counts


def _balance(seconds: Mapping[Case, float], count: int) -> list[list[Case]]:
    """The costliest case first, each into the part with the least work so far."""
    parts: list[list[Case]] = [[] for _ in range(count)]
    work = [0.0] * count
    for case in sorted(seconds, key=lambda case: (-seconds[case] * case.cards, case.id)):
        least = work.index(min(work))
        parts[least].append(case)
        work[least] += seconds[case] * case.cards
    return parts
