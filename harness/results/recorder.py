"""Builds a run's record from the updates that its checks send."""

import logging
import platform
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version

from pydantic import BaseModel

from harness.cards.scheduler import Durations
from harness.config import RunConfig
from harness.errors import counted
from harness.matrix.features import Features
from harness.planning.planner import Plan, Planner
from harness.results.attempt import Attempt, Clean, as_json_value, cleaner
from harness.results.record import CaseFacts, CaseResult, CheckResult, DeclaredAxes, LeftOut, Run
from harness.results.summary import case_headline
from harness.results.verdict import RED, check_state, full_durations, run_verdict, settle
from harness.results.waivers import Waivers, waiver_findings
from harness.results.writer import RecordWriter, link_latest
from harness.selection import Selection, known_check_names

logger = logging.getLogger(__name__)


class Update(BaseModel):
    """What the process that runs a check tells the controller after each phase of it."""

    check: CheckResult | None = None  # all of its result so far
    case: CaseFacts = CaseFacts()

    @classmethod
    def of(cls, attempt: Attempt, facts: CaseFacts, clean: Clean) -> "Update":
        """Return the update. Only free text is cleaned: a secret must not alter a name or a path."""
        fields = facts.model_dump()
        for name in ("evidence", "cause", "retried_after"):
            fields[name] = as_json_value(fields[name], clean)
        return cls(check=attempt.result(clean), case=CaseFacts.model_validate(fields))


def empty_record(planner: Planner, plan: Plan, tier: str) -> Run:
    """Return the record of a plan before anything has run."""
    engine = planner.engine
    record = Run(backend=engine.platform.name, soc=engine.platform.chip, tier=tier, started=time.time())
    if engine.release:
        record.release = str(engine.release)
    for case in plan.cases:
        name = case.matrix.path.stem
        result = CaseResult(id=case.id, outcome="skipped", axes=case.axes, matrix=name, expect=case.expect)
        result.unproven = Features(case).unproven
        record.cases.append(result)
    record.left_out = [LeftOut(**asdict(omission)) for omission in plan.left_out]
    for matrix in dict.fromkeys(case.matrix for case in plan.cases):
        axes = {axis: [value.label for value in values] for axis, values in matrix.axes.items()}
        impossible = list(planner.spaces[matrix].impossible_pairs())
        record.spaces.append(DeclaredAxes(matrix=matrix.path.stem, axes=axes, impossible=impossible))
    return record


def _first_record(config: RunConfig, planner: Planner, plan: Plan, selection: Selection) -> Run:
    record = empty_record(planner, Plan(list(selection.selected), plan.left_out), config.option.tier)
    record.versions = {"npu-matrix": version("npu-matrix"), **planner.engine.describe()}
    record.host = platform.node()
    record.cards = config.count_cards(planner.engine, hosts=1)
    record.recording = config.option.record
    record.notices += selection.notices
    record.not_judged += selection.not_judged
    if deselected := len(plan.cases) - len(selection.selected):
        record.not_judged.append(f"{counted(deselected, 'case')} not selected")
    names = known_check_names()
    for case, result in zip(selection.selected, record.cases, strict=True):
        result.reproduce = config.reproduce(case)
        result.not_run = list(selection.known[case.id])
        for name, reason in selection.left_out.get(case.id, {}).items():
            if name not in result.not_run:  # as when one's own check replaces a packaged one
                result.left_out[name] = reason
        names.update(result.not_run, result.left_out)
    for finding in waiver_findings(planner.matrices, names):
        record.notices.append(f"{finding.place}: {finding.message}")
    return record


class Recorder:
    """Keeps the record in step with the checks, and on disk. Used by the controller alone.

    It knows a test by its node ID.
    """

    def __init__(
        self, config: RunConfig, planner: Planner, plan: Plan, selection: Selection, waivers: Waivers
    ) -> None:
        self.record = _first_record(config, planner, plan, selection)
        self.folder = config.folder
        self.checks: dict[str, tuple[CaseResult, str]] = {}  # the case and the check's name, by test
        self._engine = planner.engine
        self._waivers = waivers
        self._launches = not config.option.url
        self._results = list(zip(selection.selected, self.record.cases, strict=True))
        self._pending: dict[str, set[str]] = {}  # by case ID
        self._last_tests = set()
        for case, result in self._results:
            names = selection.selected[case]
            self.checks |= {test: (result, name) for test, name in names.items()}
            self._pending[case.id] = set(names.values())
            self._last_tests.add(list(names)[-1])
        self._reruns: Counter[str] = Counter()
        self._to_rerun: set[str] = set()
        self._ended_cases = 0
        self._writer = RecordWriter(self.folder, self.record)
        if not config.option.results:
            link_latest(self.folder)

    def begin_test(self, test: str) -> None:
        self._to_rerun.discard(test)

    def note_rerun(self, test: str) -> None:
        """Note that the test went wrong, and that another plugin will run it again."""
        if test not in self._to_rerun:
            self._to_rerun.add(test)
            self._reruns[test] += 1

    def update(self, test: str, update: Update, failure: str | None) -> bool:
        """Store one phase of a test, with pytest's text if it failed. Return False if the disk is full."""
        if test not in self.checks:
            if failure is not None:
                self.record.errors.append(cleaner()(f"{test}, a test with no case, failed.\n{failure}"))
            return True
        case = self.checks[test][0]
        for field in update.case.model_fields_set:
            setattr(case, field, getattr(update.case, field))
        if update.check:
            self._store(test, update.check)
        if failure is not None and not (update.check and check_state(update.check) in RED):
            self._overrule(test, failure)
        return self._writer.update(case)

    def ends_its_case(self, test: str) -> bool:
        return test in self._last_tests and test not in self._to_rerun

    def end_test(self, test: str) -> None:
        """Show how the test's case ended, if this was its last test."""
        if self.ends_its_case(test):
            self._ended_cases += 1
            headline = case_headline(self.checks[test][0])
            logger.info("[%d/%d] %s", self._ended_cases, len(self.record.cases), headline)

    def close(self, exit_code: int, *, stopped_at_failure: bool) -> bool:
        """Save the verdict, which may not be green unless pytest's is. Return False if the disk is full."""
        record = self.record
        if stopped_at_failure or not any(self._pending.values()):
            record.ended = time.time()
        if exit_code and run_verdict(record).green:
            record.errors.append(f"pytest ended with exit code {exit_code}. Its output says why.")
        record.notices += self._waivers.notices(self._results)
        if self._launches and (seconds := full_durations(record)):
            Durations(self._engine).record(seconds)
        logger.debug("verdict: %s", run_verdict(record).line)
        if self._writer.close():
            return True
        record.errors.append(f"The record in {self.folder} is incomplete: the disk is full.")
        self._writer.close()  # results.json may have fitted, and must not stay green
        return False

    def failed_cases(self, earlier: Mapping[str, str]) -> dict[str, str]:
        """Return the case ID of each test that was red when it last ran, given those before this run."""
        failed = dict(earlier)
        for test, (case, name) in self.checks.items():
            for check in case.checks:
                if check.name != name:
                    continue
                if check_state(check) in RED:
                    failed[test] = case.id
                else:
                    failed.pop(test, None)
        return failed

    def _overrule(self, test: str, failure: str) -> None:
        """Store a failure from another plugin or a worker's crash. A fault that the check found stands."""
        case, name = self.checks[test]
        if not any(known.name == name and check_state(known) == "failed" for known in case.checks):
            self._store(test, CheckResult(name=name, outcome="error", message=cleaner()(failure)))

    def _store(self, test: str, check: CheckResult) -> None:
        case = self.checks[test][0]
        check.reruns = self._reruns[test]
        case.checks = [known for known in case.checks if known.name != check.name] + [check]
        case.not_run = [name for name in case.not_run if name != check.name]
        case.phases["checks"] = round(sum(known.seconds for known in case.checks), 2)
        self._pending[case.id].discard(check.name)
        settle(case, finished=not self._pending[case.id])
