"""Makes one test of each check for each case that it applies to, grouped by case."""

import glob
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from harness.errors import HarnessError, InputError, Place, suggestion
from harness.files import nearby
from harness.matrix.case import Case
from harness.plugin import internals
from harness.plugin.state import case_of, check_name, refusing, state
from harness.results.suites import OWN, PACKAGED, files_in
from harness.results.waivers import Waivers, read_waivers

_PARAMETERS = pytest.StashKey[dict[Case, Any]]()
_ERROR = pytest.StashKey[Exception]()  # raised once, after collection
_FILES = pytest.StashKey[set[Path]]()  # that pytest collected
_SELECTION_DONE = pytest.StashKey[bool]()
HAS_CHECKS = pytest.StashKey[bool]()

_ARGUMENTS = ("when", "order", "may_damage")


@dataclass(frozen=True)
class Check:
    """The arguments of the `pytest.mark.check` markers on a test, its class and its module."""

    conditions: tuple[Callable[[Case], object], ...] = ()
    order: int = 50
    may_damage: bool = False

    @classmethod
    def of(cls, item: pytest.Item) -> "Check":
        """Return the merged markers: every `when` must hold, and otherwise the closest wins."""
        conditions: list[Callable[[Case], object]] = []
        settings: dict[str, Any] = {}
        for marker in item.iter_markers("check"):
            for name in marker.kwargs.keys() - set(_ARGUMENTS):
                raise InputError(_place(item), f"check() takes no '{name}'. {suggestion(name, _ARGUMENTS)}")
            arguments = dict(marker.kwargs)
            conditions += marker.args
            if "when" in arguments:
                conditions.append(arguments.pop("when"))
            settings = arguments | settings
        if not all(map(callable, conditions)):
            raise InputError(
                _place(item), "check() takes a function of the case: write when=lambda case: ..."
            )
        if not isinstance(settings.get("order", 0), int | float):
            raise InputError(_place(item), "the order in check() must be a number.")
        return cls(tuple(conditions), **settings)

    def applies_to(self, case: Case) -> bool:
        """Return whether the check is for this case. A refusal case counts only if `when` asks for one."""
        if case.expect != "pass" and self._picks(replace(case, expect="pass")):
            return False
        return self._picks(case)

    def _picks(self, case: Case) -> bool:
        return all(condition(case) for condition in self.conditions)


@pytest.fixture
def case(request: pytest.FixtureRequest) -> Case:
    """The point of the matrix under test."""
    parameter: Case = request.param
    return parameter


def markers_of(case: Case) -> list[pytest.MarkDecorator]:
    width = pytest.mark.multicard if case.cards > 1 else pytest.mark.singlecard
    return [width, pytest.mark.case(family=case.model.family, cards=case.cards, **case.features)]


def pytest_sessionstart(session: pytest.Session) -> None:
    session.config.stash[_FILES] = set()
    internals.collect_everything_under_lf(session.config)


@pytest.hookimpl(tryfirst=True)  # so that the case leads the ID of a check with parameters of its own
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if not _is_check(metafunc.definition):
        return
    config = metafunc.config
    config.stash[HAS_CHECKS] = True
    parameters = []
    if _ERROR not in config.stash:
        try:
            check = Check.of(metafunc.definition)
            parameters = [param for case, param in _parameters(config).items() if check.applies_to(case)]
        except (HarnessError, OSError) as error:  # raised here, it would be a traceback for every suite
            config.stash[_ERROR] = error
    metafunc.parametrize("case", parameters, indirect=True)


def _is_check(item: object) -> bool:
    """Return whether it takes our `case`, and not a parameter or fixture of its own by that name."""
    return isinstance(item, pytest.Function) and internals.module_of_fixture(item, "case") == __name__


def _parameters(config: pytest.Config) -> dict[Case, Any]:
    if _PARAMETERS not in config.stash:
        cases = state(config).plan.cases
        config.stash[_PARAMETERS] = {c: pytest.param(c, id=c.id, marks=markers_of(c)) for c in cases}
    return config.stash[_PARAMETERS]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if isinstance(collector, pytest.File):
        collector.config.stash[_FILES].add(collector.path)
    if report.skipped:  # as by `importorskip`, so its checks are not even known
        state(collector.config).not_judged.append(f"{nearby(collector.path)} skipped")
    # pytest leaves a skipped test in the place of a check that applies to no case.
    report.result[:] = [node for node in report.result if not _is_check(node) or case_of(node)]
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    with refusing():
        if _ERROR in config.stash:
            raise config.stash[_ERROR]
        checks = _checks_by_name(config, items)
    for case, name in checks:
        state(config).checks.setdefault(case.id, []).append(name)
    items[:] = [item for item in items if not case_of(item)] + list(checks.values())
    yield
    config.stash[_SELECTION_DONE] = True


def _checks_by_name(config: pytest.Config, items: list[pytest.Item]) -> dict[tuple[Case, str], pytest.Item]:
    """Return the checks in their order. One's own replaces a packaged one of the same file and name."""
    notices = state(config).notices
    named: dict[tuple[Case, str], pytest.Item] = {}
    for item in sorted(filter(case_of, items), key=lambda item: Check.of(item).order):
        case, name = case_of(item), check_name(item)
        assert case
        other = named.setdefault((case, name), item)
        if other is item:
            continue
        own = [one for one in (item, other) if one.path.parent != PACKAGED]
        if len(own) != 1 or item.path.name != other.path.name:
            raise InputError(
                _place(item),
                f"{name} is also the name of the check at {_place(other)}. "
                "Rename one, since records and waivers know a check by its name.",
            )
        named[case, name] = own[0]
        notice = f"{name} in {nearby(own[0].path)} replaces the packaged check of that name."
        if notice not in notices:
            notices.append(notice)
    return named


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """Group what is left by case. Only now has every plugin had its turn to deselect and reorder."""
    if _SELECTION_DONE not in session.config.stash:
        return
    run = state(session.config)
    others = [item for item in session.items if not case_of(item)]
    for item in sorted(filter(case_of, session.items), key=lambda item: Check.of(item).order):
        if case := case_of(item):
            run.selected.setdefault(case, []).append(item)
    session.items[:] = others + [item for checks in run.selected.values() for item in checks]
    if run.selected:
        with refusing():
            run.waivers = Waivers(read_waivers(), run.engine)
        if run.is_controller:
            _add_uncollected_checks(session)


def _add_uncollected_checks(session: pytest.Session) -> None:
    """Find the checks that a path, a node ID or --ignore left out, so that the record can name them."""
    config, run = session.config, state(session.config)
    collected = config.stash[_FILES]
    if any("::" in argument for argument in config.args):
        collected = set()
    folders = {node.path: node for item in session.items for node in item.listchain()}
    for file in sorted(_suite_files(session) - collected):
        module = pytest.Module.from_parent(folders.get(file.parent, session), path=file)
        try:
            items = list(_items_under(module))
        except (Exception, pytest.skip.Exception):  # its checks are unknown, so its name stands for them
            for names in run.checks.values():
                names.append(str(nearby(file)))
            continue
        for item in items:
            if case := case_of(item):
                names = run.checks.setdefault(case.id, [])
                if check_name(item) not in names:
                    names.append(check_name(item))


def _suite_files(session: pytest.Session) -> set[Path]:
    """Return the files under `testpaths`, and in any `suites` folder from which a check was selected."""
    config = session.config
    roots = {item.path.parent for item in session.items if item.path.parent.name == OWN.name}
    for pattern in config.getini("testpaths"):
        matches = glob.glob(pattern, root_dir=config.rootpath, recursive=True)  # noqa: PTH207
        roots.update(config.rootpath / match for match in matches)
    files = set()
    for root in roots:
        files.update(files_in(root) if root.is_dir() else [root])
    return files


def _items_under(collector: pytest.Collector) -> Iterator[pytest.Item]:
    for node in collector.collect():
        if isinstance(node, pytest.Item):
            yield node
        else:
            yield from _items_under(node)


def _place(item: pytest.Item) -> Place:
    return Place(nearby(item.path), (item.reportinfo()[1] or 0) + 1)
