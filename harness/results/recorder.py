"""Builds a run's record from the updates that its checks send."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from harness.results.record import CaseFacts, CaseResult, CheckResult, Run
from harness.results.verdict import check_state, run_verdict, settle


class Update(BaseModel):
    """What the process that runs a check tells the controller after each phase of it."""

    check: CheckResult | None = None  # all of its result so far
    case: CaseFacts = CaseFacts()


class Recorder:
    """Keeps each case's outcome in step with its checks. Used by the controller alone."""

    def __init__(self, record: Run, selected: Mapping[str, Sequence[str]]) -> None:
        """`selected` has the names of the checks that are to run, by case ID."""
        self.record = record
        self.cases = {case.id: case for case in record.cases}
        self._pending = {case_id: set(names) for case_id, names in selected.items()}
        self._reruns: Counter[tuple[str, str]] = Counter()

    def update(self, case_id: str, update: Update) -> None:
        """Store the facts that the update sets, and its check in place of any earlier result."""
        case = self.cases[case_id]
        for name in update.case.model_fields_set:
            setattr(case, name, getattr(update.case, name))
        if update.check:
            self._store(case, update.check)

    def overrule(self, case_id: str, check: CheckResult) -> None:
        """Store a red result that did not come from the check. A failure that it found itself stands."""
        case = self.cases[case_id]
        if not any(known.name == check.name and check_state(known) == "failed" for known in case.checks):
            self._store(case, check)

    def note_rerun(self, case_id: str, check: str) -> None:
        """Note that the check went wrong, and that another plugin will run it again."""
        self._reruns[case_id, check] += 1

    def end(self, *, stopped_at_failure: bool, complaint: str) -> None:
        """Close the record. `complaint` is pytest's own, if it has one, which no green record may hide."""
        if stopped_at_failure or not any(self._pending.values()):
            self.record.ended = time.time()
        if complaint and run_verdict(self.record).green:
            self.record.errors.append(complaint)

    def _store(self, case: CaseResult, check: CheckResult) -> None:
        check.reruns = self._reruns[case.id, check.name]
        case.checks = [known for known in case.checks if known.name != check.name] + [check]
        case.not_run = [name for name in case.not_run if name != check.name]
        case.phases["checks"] = round(sum(known.seconds for known in case.checks), 2)
        self._pending[case.id].discard(check.name)
        settle(case, finished=not self._pending[case.id])
