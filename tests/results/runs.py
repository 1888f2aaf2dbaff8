"""Made-up records, for tests of what the report says about them."""

import itertools

from harness.accuracy.score import Score
from harness.diagnose.triage import Cause
from harness.results.record import CaseResult, CheckResult, DeclaredAxes, Run

START = 1_700_000_000.0
CRASH = Cause(
    kind="product",
    title="Vector core exception",
    remedy="Read the plog.",
    line=55,
    text="RuntimeError: error code:507035",
    context=["before", "RuntimeError: error code:507035", "after"],
)


def result(outcome="passed", message="", check="test_load", fields=None, **axes):
    axes = {"model": "m", **axes}
    case_id = "-".join(f"{axis}{label}" if isinstance(label, int) else label for axis, label in axes.items())
    checks = [
        CheckResult(name="test_label", outcome="passed"),
        CheckResult(name=check, outcome=outcome, message=message),
    ]
    known = {"matrix": "demo", "reproduce": f"pytest --case {case_id}", "checks": checks, **(fields or {})}
    return CaseResult(id=case_id, outcome=outcome, axes=axes, **known)


def run_of(*cases, **fields):
    known = {"backend": "ascend", "soc": "a2", "release": "0.23.0", "started": START, "ended": START + 60}
    return Run(cases=list(cases), **known | fields)


def large_run(count):
    axes = {
        "model": [f"model_{letter}" for letter in "abcdefgh"],
        "parallel": ["tp1", "tp2", "tp2_ep", "dp2_ep", "dp2_tp2_ep", "pp2", "tp4"],
        "graph": ["eager", "acl", "acl_decode", "acl_full"],
        "sleep": [0, 1, 2],
        "nz": [0, 1, 2],
    }
    cases = []
    for number, labels in enumerate(itertools.islice(itertools.product(*axes.values()), count)):
        broken = labels[1].endswith("ep") and labels[3] == 2
        started = START + number // 8 * 100
        fields = {"cards": [number % 8], "started": started, "ended": started + 90}
        fields |= {"cause": CRASH, "log": "server.log"} if broken else {}
        case = result("failed" if broken else "passed", fields=fields, **dict(zip(axes, labels, strict=True)))
        case.checks[1].scores = [score(0.8 - number % 7 / 300)]
        cases.append(case)
    return run_of(*cases, spaces=[DeclaredAxes(matrix="demo", axes=axes)])


def score(value, passed=True):
    interval = (value - 0.82, value - 0.78)
    items = {"items_used": 200, "items_total": 1319}
    return Score(
        task="gsm8k",
        metric="exact_match",
        score=value,
        baseline=0.8,
        interval=interval,
        passed=passed,
        **items,
    )
