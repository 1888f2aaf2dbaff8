"""`npu-matrix plan`: what would run, its card-hours, and why not the rest."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from harness.cards.scheduler import Durations
from harness.engines.detect import open_engine
from harness.engines.engine import Engine, versions_text
from harness.engines.pair import example_launches
from harness.errors import Finding, HarnessError, counted
from harness.lint.files import findings_by_case
from harness.matrix.case import Case
from harness.matrix.loading import load_matrices
from harness.planning.options import ENGINE_OPTIONS, declare, engine_options
from harness.planning.planner import Plan, Planner
from harness.secrets import redact, redact_argv
from harness.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    declare(parser.add_argument, "--tier", "--case", "--matrix", "--cards", *ENGINE_OPTIONS)
    parser.add_argument("-k", default="", dest="keyword", metavar="EXPR", help="select by name, as in pytest")
    parser.add_argument(
        "-m", default="", dest="markexpr", metavar="EXPR", help="select by marker, as in pytest"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with each launch")


def run(arguments: argparse.Namespace) -> int:
    matrices = load_matrices(arguments.matrix)
    options = engine_options(arguments, planning_only=True)
    if not options.backend and len(backends := {matrix.backend for matrix in matrices}) == 1:
        options = replace(options, backend=backends.pop())
    engine = open_engine(options)
    planner = Planner(matrices, engine, arguments.cards)
    if not planner.spaces:
        raise HarnessError(f"none of the matrices is for the {engine.platform.name} backend.")
    plan = planner.plan(arguments.tier, arguments.case)
    if arguments.keyword or arguments.markexpr:
        plan = _select(planner, plan, arguments)
    findings = findings_by_case(engine, plan.cases)
    seconds = [*map(Durations(engine).seconds, plan.cases)]
    hours = sum(case.cards * each for case, each in zip(plan.cases, seconds, strict=True)) / 3600
    if arguments.json:
        cases = []
        for case, each in zip(plan.cases, seconds, strict=True):
            stopped_by = [f"{found.place}: {found.message}" for found in findings.get(case.id, [])]
            cases.append({**_as_json(case, each, engine), "findings": stopped_by})
        left_out = [asdict(omission) for omission in plan.left_out]
        about = {"backend": engine.platform.name, "tier": arguments.tier, "stack": engine.describe()}
        print(json.dumps({**about, "card_hours": round(hours, 3), "cases": cases, "left_out": left_out}))
    else:
        stack = versions_text(engine.describe())
        print(printable(f"The {arguments.tier} tier on the {engine.platform.name} backend ({stack})\n"))
        print(printable(_as_table(plan, seconds, findings)))
        print(f"\n{counted(len(plan.cases), 'case')}, about {hours:.2f} card-hours")
        if findings:
            print(f"{len(findings):,} of them would stop on a dead setting. See `npu-matrix lint --fix`.")
    return 0


def _select(planner: Planner, plan: Plan, arguments: argparse.Namespace) -> Plan:
    """Return the plan with the cases of which -k and -m would select a check."""
    # Only here, since importing pytest takes a good part of the command's time.
    from harness import selection
    from harness.plugin.internals import matches as evaluate

    keyword = selection.with_exact_keywords(arguments.keyword, planner)
    checks = selection.known_checks()
    cases = []
    try:
        for case in plan.cases:
            if any(selection.matches(case, keyword, arguments.markexpr, evaluate, each) for each in checks):
                cases.append(case)
    except SyntaxError as error:
        raise HarnessError(f"-k or -m is not an expression that pytest reads: {error.msg}.") from None
    if not cases:
        raise HarnessError("\n".join(selection.explain_empty(planner, plan, arguments, evaluate)))
    return replace(plan, cases=cases)


def _as_json(case: Case, seconds: float, engine: Engine) -> dict[str, Any]:
    servers = {}
    for name, launch in example_launches(engine, case).items():
        servers[name] = {"argv": redact_argv(launch.argv, launch.env), "env": redact(launch.env)}
    return {
        "id": case.id,
        "cards": case.cards,
        "axes": case.axes,
        **list(servers.values())[-1],  # of a pair, a decoder's
        "servers": servers,
        "expect": case.expect,
        "keywords": case.keywords,
        "matrix": str(case.matrix.path),
        "seconds": round(seconds),
    }


def _as_table(plan: Plan, seconds: Sequence[float], findings: dict[str, list[Finding]]) -> str:
    width = max((len(case.id) for case in plan.cases), default=len("Case"))
    lines = [f"{'Case':{width}}  Cards  Minutes  Matrix"]
    for case, each in zip(plan.cases, seconds, strict=True):
        lines.append(f"{case.id:{width}}  {case.cards:5}  {each / 60:7.1f}  {case.matrix.path.name}")
        if case.id in findings:
            dead = dict.fromkeys(finding.key for finding in findings[case.id])
            lines.append(f"  lint stops it: {', '.join(dead)}")
    if names := _hashed_names(plan):
        lines += ["", *(f"In an ID, {part} is {name}." for part, name in names.items())]
    if plan.left_out:
        lines += ["", "Left out  Why", *(f"{gone.count:8,}  {gone.reason}" for gone in plan.left_out)]
    return "\n".join(lines)


def _hashed_names(plan: Plan) -> dict[str, str]:
    """Return each label that is not ASCII, by its part of an ID."""
    names = {}
    for case in plan.cases:
        for value in case.values.values():
            if not str(value.label).isascii():
                names[value.id_part] = str(value.label)
    return names
