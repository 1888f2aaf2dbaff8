"""Turns matrices into the cases of a tier, each configuration once."""

import difflib
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.engines.engine import Engine
from harness.engines.pair import example_launches
from harness.engines.rules import VLLM_RULES, Exclusion, Kind, Rule
from harness.errors import HarnessError, InputError
from harness.matrix.case import DEFAULTS, Case, Matrix, Value, id_part, read_label
from harness.matrix.parallel import EXTERNAL_DP, PREFILL, TRANSFER, Parallel
from harness.matrix.settings import Limited, merge
from harness.planning.space import CaseSpace, Omission

PLAIN_GRAPHS = ("eager", "default")
_PLAIN_OF = "plain-of-"  # in the ID of a `Planner.plain` case, before that of the case that it is made from


@dataclass(frozen=True)
class Plan:
    """The cases that a run takes, and the combinations that it leaves out."""

    cases: list[Case]  # by ID
    left_out: list[Omission]


class Planner:
    """Plans the matrices that are for this backend. ``cards`` is the most that one case may take."""

    def __init__(self, matrices: Sequence[Matrix], engine: Engine, cards: int | None) -> None:
        self.matrices = matrices
        self.engine = engine
        self.cards = cards
        self._rules = [*VLLM_RULES, *engine.rules(), Rule(("parallel",), self._too_wide, "case")]
        self.spaces: dict[Matrix, CaseSpace] = {}
        self._matrices_by_ending: dict[str, list[Matrix]] = defaultdict(list)  # by an ID's last word
        for matrix in matrices:
            if matrix.backend != engine.platform.name:
                continue
            self.spaces[matrix] = CaseSpace(matrix, engine, self._rules)
            for ending in _id_endings(matrix):
                self._matrices_by_ending[ending].append(matrix)

    def plan(self, tier: str, case_ids: Sequence[str] | None = None) -> Plan:
        """Return the cases with these IDs, or else those that the tier's covers pick."""
        if case_ids:
            by_id = {case.id: case for case in map(self.case, case_ids)}
            return Plan(list(by_id.values()), [])
        picked: list[Case] = []
        left_out: list[Omission] = []
        for space in self.spaces.values():
            cases, omissions = space.pick(tier)
            picked += cases
            left_out += omissions
        distinct: dict[Hashable, Case] = {}
        for case in sorted(picked, key=_best_name_first):
            self._check_unique_id(case)
            kept = distinct.setdefault(self._identity(case), case)
            if kept.id != case.id:
                axes = {axis: [label] for axis, label in case.axes.items()}
                left_out.append(Omission(f"the same launch and checks as {kept.id}", 1, axes))
        return Plan(sorted(distinct.values(), key=lambda case: case.id), _by_reason(left_out))

    def case(self, case_id: str) -> Case:
        """Return the case with this ID: any valid combination, whether or not a cover picks it."""
        wanted = "-".join(map(id_part, case_id.split("-")))  # so that a label can be typed in its own script
        if f"-{_PLAIN_OF}" in wanted:
            return self._plain_case(wanted)
        found = [space.find(wanted) for space in self.spaces.values()]
        for case in found:
            if isinstance(case, Case):
                self._check_unique_id(case)
                return case
        for reason in filter(None, found):
            raise HarnessError(f"{case_id} cannot run: {reason}.")
        raise HarnessError(
            f"no {self.engine.platform.name} matrix has a case {case_id}. {self._hint(case_id)}"
        )

    def vary(self, case: Case, labels: Mapping[str, str | int]) -> Case | None:
        """Return the case with some axes changed, if that is valid."""
        return self.spaces[case.matrix].simplest({**case.axes, **labels}, or_refused=True)

    def simplest(self, case: Case) -> Case | None:
        """Return the simplest valid case of this model in its matrix, unless it has the same launch."""
        simplest = self.spaces[case.matrix].simplest({"model": case.model_name})
        if simplest is None or self._what_it_tests(simplest) == self._what_it_tests(case):
            return None
        return simplest

    def plain(self, case: Case, graph: str) -> Case | None:
        """Return the case's model and layout in this graph mode, with no `additional_config`, if valid.

        It need not be a case of any matrix. Of a pair it is one prefiller alone, which no transfer can harm.
        """
        values = {axis: value for axis, value in case.values.items() if axis in ("model", "parallel")}
        case = case.roles.get(PREFILL, case)
        serve = case.serve
        if case.role:
            values["parallel"] = read_label("parallel", str(case.parallel), self.engine.platform.name)
            serve = merge(serve, {TRANSFER: None, EXTERNAL_DP: None})
        values["graph"] = read_label("graph", graph, self.engine.platform.name)
        matrix = replace(
            case.matrix,
            name=f"{_PLAIN_OF}{case.id}",
            axes={axis: (_without_settings(value),) for axis, value in values.items()},
            excludes=(),
            includes=(),
            layer=replace(case.matrix.layer, settings=Limited.model_construct(serve=serve, env={**case.env})),
        )
        return CaseSpace(matrix, self.engine, self._rules).simplest({})

    def _plain_case(self, case_id: str) -> Case:
        """Return a case of `plain` by its ID, so that a reference that a message names can be run."""
        label, _, origin = case_id.partition(f"-{_PLAIN_OF}")
        plain = None
        if (graph := label.rpartition("-")[2]) in PLAIN_GRAPHS:
            plain = self.plain(self.case(origin), graph)
        if not plain or plain.id != case_id:
            raise HarnessError(f"{case_id} is not a reference of {origin}. Copy the whole ID.")
        self.spaces[plain.matrix] = CaseSpace(plain.matrix, self.engine, self._rules)
        return plain

    def _too_wide(self, parallel: Parallel) -> Exclusion | None:
        if self.cards is not None and parallel.cards > self.cards:
            return Exclusion(Kind.UNSUPPORTED, f"needs {parallel.cards} cards, and this run has {self.cards}")
        return None

    def _what_it_tests(self, case: Case) -> Hashable:
        launches = example_launches(self.engine, case).values()
        commands = tuple((launch.argv, frozenset(launch.env.items())) for launch in launches)
        checks = case.expect, case.sleep, case.model.noise_ceiling, repr(case.model.tasks)
        return commands, tuple(case.proxy), case.launcher, checks

    def _identity(self, case: Case) -> Hashable:
        """Return what two cases must share to run as one. A check or a waiver can aim at any axis value."""
        built_in = case.values["model"].id_part, case.parallel, case.graph, case.nz
        own = frozenset((axis, value.id_part) for axis, value in case.values.items() if axis not in DEFAULTS)
        return built_in, own, self._what_it_tests(case), tuple(case.benchmarks)

    def _check_unique_id(self, case: Case) -> None:
        """Refuse an ID that any combination of another matrix also has, whichever tier would pick it."""
        ending = case.id.removesuffix("-refused").rpartition("-")[2]
        for matrix in self._matrices_by_ending[ending]:
            if matrix is case.matrix:
                continue
            other = self.spaces[matrix].find(case.id)
            if isinstance(other, Case) and self._identity(other) != self._identity(case):
                raise InputError(
                    matrix.layer.place("axes"),
                    f"the ID {case.id} also names a different case in {case.matrix.path}. "
                    "Give one of the two matrices a `name:`.",
                    "name",
                )

    def _hint(self, case_id: str) -> str:
        model = case_id.partition("-")[0]
        having = [m for m in self.matrices if any(value.id_part == model for value in m.axes["model"])]
        if having and not any(matrix in self.spaces for matrix in having):
            return f"Its model is in {having[0].path}: add --backend {having[0].backend}."
        corrected = (space.find(_nearest_id(case_id, matrix)) for matrix, space in self.spaces.items())
        known = [case.id for case in (*corrected, *self.plan("pr").cases) if isinstance(case, Case)]
        nearest = difflib.get_close_matches(case_id, known, n=1)
        return f"Did you mean {nearest[0]}?" if nearest else "`npu-matrix plan` lists the IDs."


def _without_settings(value: Value) -> Value:
    """Return the value with layers that set nothing, but still say where a model's facts are written."""
    nothing: dict[str, Any] = {"serve": {}, "additional_config": {}, "env": {}}
    layers = [replace(layer, settings=layer.settings.model_copy(update=nothing)) for layer in value.layers]
    return replace(value, layers=tuple(layers), covered=True)


def _id_endings(matrix: Matrix) -> list[str]:
    """Return the words that the matrix's case IDs can end with."""
    if matrix.name:
        return [matrix.name]
    *_, last_axis = matrix.axes.values()
    return [value.id_part for value in last_axis]


def _nearest_id(case_id: str, matrix: Matrix) -> str:
    """Return the ID with each word changed to the nearest value of its axis."""
    words = []
    for word, values in zip(case_id.split("-"), matrix.axes.values(), strict=False):
        words += difflib.get_close_matches(word, [value.id_part for value in values], n=1, cutoff=0)
    if matrix.name:
        words.append(matrix.name)
    return "-".join(words)


def _best_name_first(case: Case) -> tuple[int, int, str]:
    """Return a sort key. Of equal cases, the one with most built-in axes and the shortest ID is kept."""
    return -len(DEFAULTS.keys() & case.values), len(case.id), case.id


def _by_reason(omissions: Sequence[Omission]) -> list[Omission]:
    """Return one omission for each reason, the largest first."""
    counts: dict[str, int] = {}
    labels: dict[str, dict[str, list[str | int]]] = {}
    for omission in omissions:
        counts[omission.reason] = counts.get(omission.reason, 0) + omission.count
        axes = labels.setdefault(omission.reason, {})
        for axis, values in omission.axes.items():
            axes[axis] = list(dict.fromkeys([*axes.get(axis, []), *values]))
    merged = (Omission(reason, count, labels[reason]) for reason, count in counts.items())
    return sorted(merged, key=lambda omission: (-omission.count, omission.reason))
