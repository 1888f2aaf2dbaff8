"""Checks that the running workers are what the case's ID says."""

from collections.abc import Iterator, Sequence
from itertools import product

from harness.checks.workloads import Workloads
from harness.engines.evidence import Evidence
from harness.errors import Findings
from harness.matrix.case import Case


def check_label(workloads: Workloads) -> None:
    """Raise a finding for each way in which the workers differ from the case's axis values."""
    server = workloads.server
    _ = workloads.single_answers  # a graph is only proven by a decode step that replays it
    findings = []
    for name, case, workers in server.read_groups():
        for mismatch in (*layout_mismatches(case, workers), *server.engine.verify(case, workers)):
            findings.append(f"The {name} is not what its label says: {mismatch}")
    if findings:
        raise Findings(findings)


def layout_mismatches(case: Case, workers: Sequence[Evidence]) -> Iterator[str]:
    """Yield each way in which the workers' ranks, experts or dtype differ from the case's."""
    parallel = case.parallel
    expected = sorted(
        parallel.pcp * list(product(range(parallel.dp), range(parallel.pp), range(parallel.tp)))
    )
    seen = sorted((worker.dp_rank, worker.pp.rank, worker.tp.rank) for worker in workers)
    if seen != expected:
        yield f"expected {len(expected)} workers, but {len(seen)} reported, with (DP, PP, TP) ranks {seen}"
    if parallel.ep and not any(worker.experts for worker in workers):
        yield "expected experts split between workers, but no worker has any"
    for worker in workers:
        for mismatch in _worker_mismatches(case, worker):
            yield f"{worker.name}: {mismatch}"


def _worker_mismatches(case: Case, worker: Evidence) -> Iterator[str]:
    parallel, experts = case.parallel, worker.experts
    # The DP ranks of a dense model may be separate engines, which form no group.
    groups = [("TP", worker.tp, parallel.tp), ("PP", worker.pp, parallel.pp)]
    if experts:
        groups.append(("DP", worker.dp, parallel.dp))
    for kind, group, size in groups:
        if group.size != size:
            yield f"expected a {kind} group of {size}, but it is in one of {group.size}"
    if worker.dtype != case.dtype:
        yield f"expected {case.dtype}, but it computes in {worker.dtype}"
    split = parallel.ep and parallel.dp * parallel.tp * parallel.pcp > 1
    if experts and (experts.local < experts.total) != split:
        held = f"{experts.local} of {experts.total} experts"
        yield f"expected EP {'on' if split else 'off'}, but it holds {held}"
