"""Which checks run on which cases: the files that hold checks, what a check asks for, and -k."""

import argparse
import ast
import filecmp
import glob
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.engines.detect import open_engine
from harness.errors import HarnessError, InputError, Place, suggestion
from harness.files import SHIPPED
from harness.folders import own_folders
from harness.matrix.case import FEATURES, TIERS, Case
from harness.planning.options import engine_options
from harness.planning.planner import Plan, Planner
from harness.services.endpoint import CAPABILITIES, missing_capabilities

PACKAGED = SHIPPED / "suites"

# Needs that the run prepares before it launches a case. The others are capabilities of the endpoint.
REFERENCE = "reference"
TASKS = "tasks"
AGAINST = "against"  # the other build of --against
SPEED_BASELINES = "speed_baselines"  # whose place the other build takes
TIMING = "timing"  # a device whose speed means something
NEEDS = (*CAPABILITIES, REFERENCE, TASKS, AGAINST, SPEED_BASELINES, TIMING)

_ARGUMENTS = ("when", "needs", "tiers", "order", "may_damage")
_OMISSIONS_SHOWN = 5


def files_in(folder: Path) -> list[Path]:
    """Return the files at any depth that pytest takes for tests by default."""
    return sorted({*folder.rglob("test_*.py"), *folder.rglob("*_test.py")})


def own_suites() -> list[Path]:
    """Return the files in ./suites, but for exact copies of packaged ones, such as a checkout has."""
    files = []
    own = own_folders().suites
    for file in files_in(own):
        packaged = PACKAGED / file.relative_to(own)
        if not (packaged.is_file() and filecmp.cmp(file, packaged, shallow=False)):
            files.append(file)
    return files


def known_check_names() -> set[str]:
    return {name for _, name in known_checks()}


def known_checks() -> set[tuple[str, str]]:
    """Return the file and name of each test in the packaged suites and ./suites, without importing them."""
    names = set()
    for file in [*files_in(PACKAGED), *own_suites()]:
        try:
            tree = ast.parse(file.read_bytes(), str(file))
        except SyntaxError as error:
            raise InputError(Place(file, error.lineno or 1), f"this is not Python: {error.msg}.") from None
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                names.add((file.name, node.name))
            elif isinstance(node, ast.alias):
                names.add((file.name, node.asname or node.name))
    return {(file, name) for file, name in names if name.startswith("test")}


def suite_files(root: Path, testpaths: Iterable[str], selected: Iterable[Path]) -> set[Path]:
    """Return the files under `testpaths`, and in any `suites` folder from which a check was selected."""
    paths = {file.parent for file in selected if file.parent.name == PACKAGED.name}
    for pattern in testpaths:
        matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
        paths.update(root / match for match in matches)
    files = set()
    for path in paths:
        if path.is_dir():
            files.update(files_in(path))
        else:
            files.add(path)
    return files


@dataclass(frozen=True)
class Check:
    """The arguments of the `check` markers on a test, its class and its module."""

    conditions: tuple[Callable[[Case], object], ...] = ()
    needs: frozenset[str] = frozenset()
    tiers: Sequence[str] = TIERS
    order: int = 50
    may_damage: bool = False

    @classmethod
    def merge(cls, markers: Iterable[tuple[Sequence[Any], Mapping[str, Any]]]) -> "Check":
        """Return markers, the closest first, as one. `when` and `needs` add up; else the closest wins."""
        conditions: list[Callable[[Case], object]] = []
        needs: set[str] = set()
        settings: dict[str, Any] = {}
        for positional, named in markers:
            for name in named.keys() - set(_ARGUMENTS):
                raise HarnessError(f"check() takes no '{name}'. {suggestion(name, _ARGUMENTS)}")
            arguments = dict(named)
            conditions += positional
            if "when" in arguments:
                conditions.append(arguments.pop("when"))
            needs.update(_read_names(arguments.pop("needs", ()), "need", NEEDS))
            if "tiers" in arguments:
                arguments["tiers"] = _read_names(arguments["tiers"], "tier", TIERS)
            settings = arguments | settings
        if not all(map(callable, conditions)):
            raise HarnessError("check() takes a function of the case: write when=lambda case: ...")
        if not isinstance(settings.get("order", 0), int | float):
            raise HarnessError("the order in check() must be a number.")
        return cls(tuple(conditions), frozenset(needs), **settings)

    def applies_to(self, case: Case) -> bool:
        """Return whether the check is for this case. A refusal case counts only if `when` asks for one."""
        if case.expect != "pass" and self._picks(replace(case, expect="pass")):
            return False
        return self._picks(case)

    def _picks(self, case: Case) -> bool:
        return all(condition(case) for condition in self.conditions)


def _read_names(written: object, kind: str, known: Sequence[str]) -> list[str]:
    if not isinstance(written, list | tuple | set | frozenset):
        written = [written]
    names = [str(name) for name in written]
    for name in names:
        if name not in known:
            raise HarnessError(f"check() knows no {kind} '{name}'. {suggestion(name, known)}")
    return names


@dataclass
class Selection:
    """What pytest has collected and selected. The plugin fills it in, and the runner reads it."""

    has_checks: bool = False
    tier: str = TIERS[0]
    selected: dict[Case, dict[str, str]] = field(default_factory=dict)  # check names by node ID, in order
    needs: dict[Case, set[str]] = field(default_factory=dict)  # of the selected checks
    known: dict[str, list[str]] = field(default_factory=dict)  # by case ID: its checks, selected or not
    left_out: dict[str, dict[str, str]] = field(default_factory=dict)  # by case ID: check -> what it lacks
    notices: list[str] = field(default_factory=list)  # for the record
    not_judged: list[str] = field(default_factory=list)  # likewise
    against: bool = False  # the run compares two builds
    emulated: bool = False

    def cases_for(self, name: str, check: Check, cases: Iterable[Case]) -> list[Case]:
        """Return the cases that the check runs on. Note those whose endpoint lacks what it needs."""
        if (SPEED_BASELINES if self.against else AGAINST) in check.needs:
            return []  # the check is for the other kind of run, so nothing is lacking
        suitable = []
        for case in filter(check.applies_to, cases):
            missing = missing_capabilities(case)
            if self.emulated:
                missing[TIMING] = "times on the emulated device say nothing of an NPU"
            reasons = [f"needs {need}: {missing[need]}" for need in sorted(check.needs & missing.keys())]
            if self.tier not in check.tiers:
                reasons.append(f"runs only with --tier {' or '.join(check.tiers)}")
            if reasons:
                self.left_out.setdefault(case.id, {})[name] = "; ".join(reasons)
            else:
                suitable.append(case)
        return suitable

    def add_known(self, case_id: str, name: str) -> None:
        """Note that the case has this check, so that the record names it if it does not run."""
        names = self.known.setdefault(case_id, [])
        if name not in names:
            names.append(name)

    def select(self, case: Case, node_id: str, name: str, needs: Iterable[str]) -> None:
        """Note that the check will run, after those selected before it."""
        self.selected.setdefault(case, {})[node_id] = name
        self.needs.setdefault(case, set()).update(needs)

    def replaces(self, name: str, new: Place, old: Place) -> bool:
        """Return whether `new` wins a shared name. One's own check replaces a packaged one of its file."""
        own = [place for place in (new, old) if place.file.absolute().parent != PACKAGED]
        if len(own) != 1 or new.file.name != old.file.name:
            raise InputError(
                new,
                f"{name} is also the name of the check at {old}. "
                "Rename one, since records and waivers know a check by its name.",
            )
        notice = f"{name} in {own[0].file} replaces the packaged check of that name."
        if notice not in self.notices:
            self.notices.append(notice)
        return own[0] == new


def plan_cases(
    planner: Planner, option: argparse.Namespace, failed_last_time: Collection[str], selection: Selection
) -> Plan:
    """Return the tier's plan, with the cases that --lf or a node ID asks for and its cover lacks."""
    selection.tier = option.tier
    selection.against, selection.emulated = bool(option.against), planner.engine.platform.emulated
    if option.url:
        if len(option.case or ()) != 1 or option.against or option.record:
            raise HarnessError("--url needs exactly one --case, and does not go with --against or --record.")
        selection.not_judged.append("which build is behind --url")
    plan = planner.plan(option.tier, option.case)
    for node_id in getattr(option, "file_or_dir", ()):
        case = _case_in(node_id, planner)
        if case and all(case.id != planned.id for planned in plan.cases):
            plan = Plan([*plan.cases, case], plan.left_out)
    if option.case:
        return plan
    cases = list(plan.cases)
    refusals = []
    for case_id in sorted(set(failed_last_time) - {case.id for case in cases}):
        try:
            cases.append(planner.case(case_id))
        except HarnessError as error:
            refusals.append(f"--lf cannot run {case_id} again: {error}")
    if refusals and len(refusals) == len(failed_last_time):
        raise HarnessError(
            f"{refusals[0]}\nUse the options of the run in which it failed, or leave out --lf."
        )
    selection.notices += refusals
    return Plan(cases, plan.left_out)


def _case_in(node_id: str, planner: Planner) -> Case | None:
    """Return the case that a node ID names, if any. A check's own parameters follow the case's ID."""
    words = node_id.partition("::")[2].partition("[")[2].removesuffix("]").split("-")
    for count in range(len(words), 0, -1):
        for space in planner.spaces.values():
            if isinstance(case := space.find("-".join(words[:count])), Case):
                return case
    return None


def markers_of(case: Case) -> dict[str, dict[str, Any]]:
    """Return the markers that -m can select a case by, with their arguments."""
    width = "multicard" if case.cards > 1 else "singlecard"
    return {width: {}, "case": {"family": case.model.family, "cards": case.cards, **case.features}}


def fenced(keyword: str) -> str:
    """Return the keyword between characters that no ID holds, since -k matches substrings."""
    return f":{keyword}:"


def with_exact_keywords(expression: str, planner: Planner) -> str:
    """Return a -k expression in which each keyword, such as `deepseek_ep`, matches only itself."""
    keywords: set[str] = set()
    for matrix in planner.matrices:
        for value in matrix.axes["model"]:
            keywords.update(f"{value.parsed.family}_{feature}" for feature in FEATURES)

    def fence(word: re.Match[str]) -> str:
        return fenced(word[0]) if word[0].lower() in keywords else word[0]

    return re.sub(r"[^\s()]+", fence, expression)


def explain_empty(
    planner: Planner, plan: Plan, option: argparse.Namespace, evaluate: Callable[[str, Any], bool]
) -> Iterator[str]:
    """Yield why nothing was selected, and where matching cases are. `evaluate` reads -k and -m."""
    backend = planner.engine.platform.name
    cases_of_tier = f"{len(plan.cases)} cases of the {option.tier} tier"
    yield f"Nothing was selected from the {cases_of_tier} on the {backend} backend."
    planners = {"": planner}
    for name in {matrix.backend for matrix in planner.matrices} - {backend}:
        try:
            options = replace(engine_options(option, planning_only=True), backend=name, engine_python=None)
            planners[f"--backend {name} "] = Planner(planner.matrices, open_engine(options), None)
        except HarnessError as error:
            yield f"The {name} matrices could not be planned: {error}"
    keyword = with_exact_keywords(option.keyword, planner)
    for prefix, other in planners.items():
        for tier in TIERS:
            cases = [c for c in other.plan(tier).cases if matches(c, keyword, option.markexpr, evaluate)]
            if cases and (prefix or tier != option.tier):
                yield f"With {prefix}--tier {tier}, {len(cases)} match, such as {cases[0].id}."
                break
    for omission in plan.left_out[:_OMISSIONS_SHOWN]:
        yield f"Left out ({omission.count}): {omission.reason}"


def matches(
    case: Case, keyword: str, marker: str, evaluate: Callable[[str, Any], bool], check: Iterable[str] = ()
) -> bool:
    """Return whether -k and -m select the case. ``check`` has the names of a check and of its file."""
    markers = markers_of(case)
    names = [case.id, *map(fenced, case.keywords), *markers, *check]

    def has_keyword(word: str, /, **_: object) -> bool:
        return any(word.lower() in name for name in names)

    def has_marker(name: str, /, **wanted: object) -> bool:
        return name in markers and wanted.items() <= markers[name].items()

    return evaluate(keyword, has_keyword) and evaluate(marker, has_marker)
