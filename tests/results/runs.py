"""Made-up records, for tests of what the report says about them."""

import itertools
import random

from harness.accuracy.score import Score
from harness.diagnose.triage import Cause
from harness.results.record import CaseResult, CheckResult, DeclaredAxes, Run
from harness.speed.measurement import Measurement

START = 1_700_000_000.0
DAY = 86_400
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


def figure(value, baseline=None, metric="output tokens a second"):
    measured = Measurement(workload="chat", metric=metric, value=value)
    if baseline:
        measured.baseline, measured.against, measured.smallest_slowdown = baseline, "baseline", 0.05
        measured.slowdown = baseline / value - 1 if measured.higher_is_better else value / baseline - 1
        measured.outcome = "failed" if measured.slowdown > 0.1 else "passed"
    return measured


def night(day, *cases, **fields):
    return run_of(*cases, started=START + day * DAY, ended=START + day * DAY + 3000, **fields)


def week():
    """Return 8 nights of 24 cases. `dense` slows by 1% a night, one case is flaky, and one breaks."""
    noise = random.Random(1)
    axes = {
        "model": ["dense", "moe"],
        "parallel": ["tp2", "dp2_tp2"],
        "graph": ["eager", "acl", "acl_full"],
        "nz": [0, 1],
    }
    red_days = {("moe", "tp2", "acl", 1): (2, 4), ("moe", "dp2_tp2", "acl_full", 1): (6, 7)}
    nights = []
    for day in range(8):
        cases = []
        for number, labels in enumerate(itertools.product(*axes.values())):
            model, _, graph, nz = labels
            started = START + day * DAY + number // 3 * 350
            fields = {"cards": [number % 3 * 2, number % 3 * 2 + 1], "started": started}
            fields["ended"] = started + noise.uniform(200, 340)
            case = result(fields=fields, **dict(zip(axes, labels, strict=True)))
            cases.append(case)
            if day in red_days.get(labels, ()):
                case.outcome = case.checks[1].outcome = "failed"
                case.checks[1].message, case.cause = f"The server died.\n{CRASH.title}", CRASH
                continue
            usual = 900 * {"eager": 1, "acl": 1.6, "acl_full": 1.9}[graph] * (1 + 0.06 * nz)
            rate = usual * noise.gauss(1, 0.01) * (1 - 0.01 * day * (model == "dense"))
            per_token = figure(16_000 / rate, 16_000 / usual, "time per token")
            case.checks[1].speed = [figure(rate, usual), per_token]
            case.checks[1].scores = [score(noise.gauss(0.8, 0.009))]
        versions = {"vllm-ascend commit": f"{noise.getrandbits(48):012x}"}
        spaces = [DeclaredAxes(matrix="demo", axes=axes)]
        nights.append(night(day, *cases, tier="nightly", cards=8, versions=versions, spaces=spaces))
    return nights
