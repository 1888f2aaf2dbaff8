"""Finds the axis values that a failure needs, by taking them away one at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from harness.matrix.case import Case
from harness.planning.planner import Planner
from harness.results.record import CaseResult
from harness.results.verdict import bad_checks, case_verdict

Answer = Literal["fails", "passes", "unclear"]


def answer(result: CaseResult, like: CaseResult | None) -> Answer:
    """Return whether a result shows the failure in ``like``; with none, any fault of the engine."""
    state = case_verdict(result).state
    if like is None:
        if state == "passed":
            return "passes"
        faulty = state in ("failed", "waived") or (result.cause and result.cause.kind == "product")
        return "fails" if faulty else "unclear"
    followed = bad_checks(like)[0]
    found = next((check for check in result.checks if check.name == followed.name), None)
    if found is None:  # a lesser case may not have the check, as with sleep 0
        return "passes" if state == "passed" and followed.name not in result.not_run else "unclear"
    if found.waiver and not followed.waiver:  # only what was known is left, which a crash could hide behind
        return "unclear" if result.cause else "passes"
    outcome = found.outcome
    if outcome == followed.outcome and _crash(result) == _crash(like):
        return "fails"
    return "passes" if outcome == "passed" else "unclear"


def _crash(result: CaseResult) -> str | None:
    return result.cause.title if result.cause else None


@dataclass
class Narrowing:
    """Assumes that a failure which one value does not show is not shown by a lesser value either."""

    planner: Planner
    original: Case
    attempt: Callable[[Case], Answer]
    _passing: dict[str, list[Case]] = field(default_factory=dict)  # by the axis that was lessened
    _tried: set[tuple[str, str | int]] = field(default_factory=set)

    def smallest(self) -> Case:
        """The least case that still fails, given that the original does."""
        case = self.original
        while step := next(self._steps(case), None):
            axis, lesser = step
            self._tried.add((axis, lesser.axes[axis]))
            match self.attempt(lesser):
                case "fails":
                    case = lesser
                case "passes":
                    self._passing.setdefault(axis, []).append(lesser)
        return case

    def conclusion(self, smallest: Case) -> str:
        """Such as "fails only with EP and sleep 2"."""
        needed = [self._name(smallest, axis) for axis in smallest.values if axis in self._passing]
        kept = [
            f"{axis} {label}"
            for axis, label in smallest.axes.items()
            if axis not in self._passing and self._lesser_labels(smallest, axis)
        ]
        if not needed and not kept:
            return "fails even in its simplest case"
        words = f"fails only with {' and '.join(needed)}" if needed else "fails"
        if kept:
            words += f"; whether it needs {' or '.join(kept)} could not be tried or judged"
        return words

    def _steps(self, case: Case) -> Iterator[tuple[str, Case]]:
        # Graph mode first: without it, every later launch is quicker.
        for axis in sorted(case.values, key=lambda axis: axis != "graph"):
            for label in self._lesser_labels(case, axis):
                lesser = None if (axis, label) in self._tried else self.planner.vary(case, {axis: label})
                if lesser and lesser.expect == case.expect and not self._known_to_pass(lesser, axis):
                    yield axis, lesser

    def _lesser_labels(self, case: Case, axis: str) -> list[str | int]:
        """The greatest first, since one pass there speaks for all below it."""
        values, own = case.matrix.axes[axis], case.values[axis]
        if axis == "parallel":
            within = [v for v in values if v is not own and v.parsed.is_within(own.parsed)]
            return [v.label for v in sorted(within, key=lambda v: (-v.parsed.cards, -v.parsed.ep))]
        if axis == "sleep":
            return sorted((v.label for v in values if v.parsed < own.parsed), reverse=True)
        plain = (self.planner.simplest(case) or case).values[axis]
        return [] if plain is own else [plain.label]

    def _known_to_pass(self, case: Case, axis: str) -> bool:
        passing = self._passing.get(axis, [])
        if axis == "parallel":
            return any(case.parallel.is_within(other.parallel) for other in passing)
        return axis == "sleep" and any(case.sleep <= other.sleep for other in passing)

    def _name(self, case: Case, axis: str) -> str:
        if axis == "sleep" and case.sleep != self.original.sleep:
            return "sleep"
        if axis == "parallel":
            # EP needs ranks to spread over, so the one size beside it is no finding.
            layout, passing = case.parallel, [other.parallel for other in self._passing[axis]]
            plain = replace(layout, ep=False)
            if (
                layout.cards == max(layout.dp, layout.tp) == 2
                and any(plain.is_within(other) for other in passing)
                and not any(other.ep for other in passing)
            ):
                return "EP"
            return str(layout)
        return f"{axis} {case.axes[axis]}"
