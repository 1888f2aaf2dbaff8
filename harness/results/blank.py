"""The record of a plan before anything has run."""

import time
from dataclasses import asdict

from harness.planning.planner import Plan, Planner
from harness.results.record import CaseResult, LeftOut, Run, Space


def blank_run(planner: Planner, plan: Plan, tier: str) -> Run:
    engine = planner.engine
    return Run(
        backend=engine.platform.name,
        release=str(engine.release) if engine.release else None,
        soc=engine.platform.chip,
        tier=tier,
        started=time.time(),
        cases=[
            CaseResult(
                id=case.id,
                outcome="skipped",
                axes=case.axes,
                matrix=case.matrix.path.stem,
                expect=case.expect,
            )
            for case in plan.cases
        ],
        left_out=[LeftOut(**asdict(omission)) for omission in plan.left_out],
        spaces=[
            Space(
                matrix=matrix.path.stem,
                axes={axis: [value.label for value in values] for axis, values in matrix.axes.items()},
                impossible=list(planner.spaces[matrix].impossible_pairs()),
            )
            for matrix in dict.fromkeys(case.matrix for case in plan.cases)
        ],
    )
