"""One matrix on one release, chip and host: which combinations are valid, and why the rest are not."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.engines.engine import Engine
from harness.engines.rules import Kind, Rule
from harness.errors import InputError
from harness.matrix.case import DEFAULTS, Case, Layer, Matrix, Pattern, Value
from harness.matrix.parallel import DECODE, ROLES
from harness.matrix.settings import UNSET, merge_all
from harness.planning.cover import MAX_TUPLES, Grid, Row, TooManyTuples, cover

_Labels = tuple[tuple[str, str | int], ...]  # (axis, label) pairs


@dataclass(frozen=True)
class Omission:
    """Combinations that a plan leaves out for one reason."""

    reason: str
    count: int
    axes: dict[str, list[str | int]]  # the values among what was left out


@dataclass(frozen=True)
class _ExcludedRows:
    kind: Kind
    reason: str
    rows: int
    duplicate_of: _Labels = ()


class CaseSpace:
    """All combinations of one matrix, for the planner. A set of rows is an integer: see `Grid`."""

    def __init__(self, matrix: Matrix, engine: Engine, rules: Sequence[Rule]) -> None:
        self.matrix = matrix
        self._axes = list(matrix.axes.values())
        self._position = {axis: position for position, axis in enumerate(matrix.axes)}
        self._grid = Grid([len(values) for values in self._axes])
        self._preference = [_simplest_first(axis, values) for axis, values in matrix.axes.items()]
        self._excluded = list(_excluded_by_limits(matrix, self._grid, engine))
        self._excluded += _excluded_without_pair(matrix, self._grid)
        for rule in rules:
            self._excluded += _excluded_by_rule(matrix, self._grid, rule)
        self._reasons: list[tuple[str, int]] = []  # each row is under the first reason that applies

        self._listed: dict[str, list[Value]] = {}  # without the values that only an include names
        for axis, values in matrix.axes.items():
            self._listed[axis] = [value for value in values if value.covered]
        self._valid = self._matching(self._listed)  # what a cover may pick
        self._leave_out_all(Kind.INVALID)
        for exclude in matrix.excludes:
            self._leave_out(exclude.why or f"excluded at {exclude.place}", self._matching(exclude.values))
        self._leave_out_all(Kind.UNSUPPORTED)
        self._runnable = self._valid  # what --case may name
        self._leave_out_all(Kind.EXPECTED_ERROR)
        self._refused = self._rows_of(Kind.EXPECTED_ERROR)
        self._leave_out_duplicates()

        self._unmet_includes = 0
        self._included: list[Row] = []
        for include in matrix.includes:
            self._included += self._include(include)
        self._runnable |= self._grid.set_of(self._included)

    def pick(self, tier: str) -> tuple[list[Case], list[Omission]]:
        """Return the tier's cases, and what is left out."""
        if tier not in self.matrix.cover:
            return [], []
        strength = self.matrix.cover[tier]
        given = [row for row in self._included if not self._grid.only(row) & self._refused]
        try:
            covering = cover(self._grid, self._valid, strength, given, self._preference)
        except TooManyTuples:
            cause = f"this cover has over {MAX_TUPLES:,} tuples to hold. Lower it, or split the matrix."
            raise InputError(self.matrix.layer.place("cover", tier), cause, tier) from None
        pinned = list(self._included)
        wanted = self._unmet_includes
        if strength:
            pinned += self._refusals()
            wanted = ~self._grid.set_of(pinned)
        cases = [self._case(row) for row in dict.fromkeys(pinned)]
        cases += [Case(self.matrix, self._values(row)) for row in covering]
        omissions = [self._omission(reason, rows & wanted) for reason, rows in self._reasons if rows & wanted]
        return cases, omissions

    def find(self, case_id: str) -> Case | str | None:
        """Return the case with this ID, or why it is left out, or None if this matrix has no such ID."""
        row = self._row_of(case_id)
        if row is None:
            return None
        only = self._grid.only(row)
        if not only & self._runnable:
            return next((reason for reason, rows in self._reasons if rows & only), None)
        case = self._case(row)
        if case.id != case_id:
            return f"its ID on this release is {case.id}"
        return case

    def simplest(self, labels: Mapping[str, str | int], *, or_refused: bool = False) -> Case | None:
        """Return the simplest runnable case with these labels, if there is one."""
        named = {}
        for axis, label in labels.items():
            named[axis] = [value for value in self.matrix.axes[axis] if value.label == label]
        rows = self._matching(named) & self._runnable
        if not or_refused:
            rows &= ~self._refused
        if not rows:
            return None
        return self._case(self._grid.first(rows, self._preference))

    def impossible_pairs(self) -> Iterator[tuple[str, str | int, str, str | int, str]]:
        """Yield each pair of values that no case can have, with the most common reason."""
        possible = self._valid | (self._grid.set_of(self._included) & ~self._refused)
        values = _rows_by_value(self.matrix, self._grid)
        for (axis, value, these), (other_axis, other, those) in itertools.combinations(values, 2):
            both = these & those
            if axis == other_axis or both & possible:
                continue
            counts = {reason: (rows & both).bit_count() for reason, rows in self._reasons if rows & both}
            reason = max(counts, key=counts.__getitem__, default="only an include names this value")
            yield axis, value.label, other_axis, other.label, reason

    def _row_of(self, case_id: str) -> Row | None:
        parts = case_id.split("-")
        ending = [part for part in parts[len(self._axes) :] if part != "refused"]
        if len(parts) < len(self._axes) or ending != self.matrix.name.split():
            return None
        row = []
        for part, values in zip(parts, self._axes, strict=False):
            known = [value.id_part for value in values]
            if part not in known:
                return None
            row.append(known.index(part))
        return tuple(row)

    def _include(self, include: Pattern) -> Iterator[Row]:
        """Yield the simplest runnable row for each combination that the include lists."""
        invalid = self._rows_of(Kind.INVALID)
        unsupported = self._rows_of(Kind.UNSUPPORTED)
        for values in itertools.product(*include.values.values()):
            named = {axis: [value] for axis, value in zip(include.values, values, strict=True)}
            rows = self._matching(self._listed | named)
            if not rows & ~invalid:
                reason = self._first_reason(Kind.INVALID, rows)
                cause = f"this include could never work: {reason}. Change or remove it."
                raise InputError(include.place, cause)
            rows &= ~invalid
            if rows & ~unsupported:
                yield self._best_of(rows & ~unsupported)
            else:
                self._leave_out_include(self._grid.first(rows, self._preference))

    def _best_of(self, rows: int) -> Row:
        for preferred in (self._valid, self._runnable, ~self._refused):
            if rows & preferred:
                return self._grid.first(rows & preferred, self._preference)
        return self._grid.first(rows, self._preference)

    def _leave_out_include(self, row: Row) -> None:
        only = self._grid.only(row)
        self._unmet_includes |= only
        if not any(only & rows for _, rows in self._reasons):
            self._reasons.append((self._first_reason(Kind.UNSUPPORTED, only), only))

    def _refusals(self) -> Iterator[Row]:
        """Yield one row for each model and NZ mode that the engine must refuse, unless an include is one."""
        refused = self._refused & self._runnable
        if not refused:
            return
        included = self._grid.set_of(self._included)
        positions = [self._position[axis] for axis in ("model", "nz") if axis in self._position]
        for values in self._grid.combinations(positions):
            rows = refused & self._grid.where(values)
            if rows and not rows & included:
                yield self._grid.first(rows, self._preference)

    def _leave_out(self, reason: str, rows: int) -> None:
        if rows := rows & self._valid:
            self._reasons.append((reason, rows))
            self._valid &= ~rows

    def _leave_out_all(self, kind: Kind) -> None:
        for excluded in self._of(kind):
            self._leave_out(excluded.reason, excluded.rows)

    def _leave_out_duplicates(self) -> None:
        for excluded in self._of(Kind.DUPLICATE):
            has_original = self._valid
            for axis, label in excluded.duplicate_of:
                has_original = self._copies_of(has_original, axis, label)
            self._leave_out(excluded.reason, excluded.rows & has_original)

    def _copies_of(self, rows: int, axis: str, label: str | int) -> int:
        """Return the rows that differ from one of ``rows`` only in not having this label."""
        # A value with settings of its own is no copy of another, whatever a rule says of its label.
        values = self.matrix.axes.get(axis, ())
        plain = {value.label: index for index, value in enumerate(values) if not _has_settings(value)}
        if label not in plain:
            return 0
        source = plain.pop(label)
        copies = 0
        for target in plain.values():
            copies |= self._grid.moved(rows, self._position[axis], source, target)
        return copies

    def _of(self, kind: Kind) -> list[_ExcludedRows]:
        return [excluded for excluded in self._excluded if excluded.kind is kind]

    def _rows_of(self, kind: Kind) -> int:
        rows = 0
        for excluded in self._of(kind):
            rows |= excluded.rows
        return rows

    def _first_reason(self, kind: Kind, rows: int) -> str:
        return next(excluded.reason for excluded in self._of(kind) if excluded.rows & rows)

    def _matching(self, values: Mapping[str, Sequence[Value]]) -> int:
        rows = self._grid.everything
        for axis, named in values.items():
            rows &= self._grid.any_of(self._position[axis], map(self.matrix.axes[axis].index, named))
        return rows

    def _omission(self, reason: str, rows: int) -> Omission:
        axes: dict[str, list[str | int]] = {}
        for axis, value, having in _rows_by_value(self.matrix, self._grid):
            if rows & having:
                axes.setdefault(axis, []).append(value.label)
        return Omission(reason, rows.bit_count(), axes)

    def _values(self, row: Row) -> dict[str, Value]:
        return {axis: values[i] for (axis, values), i in zip(self.matrix.axes.items(), row, strict=True)}

    def _case(self, row: Row) -> Case:
        if self._grid.only(row) & self._refused:
            return Case(self.matrix, self._values(row), "refusal")
        return Case(self.matrix, self._values(row))


def _rows_by_value(matrix: Matrix, grid: Grid) -> Iterator[tuple[str, Value, int]]:
    """Yield each axis, each of its values, and the rows that have the value."""
    for (axis, values), having in zip(matrix.axes.items(), grid.having, strict=True):
        for value, rows in zip(values, having, strict=True):
            yield axis, value, rows


def _has_settings(value: Value) -> bool:
    for layer in value.layers:
        for settings in (each.settings for each in layer.with_roles):
            if settings.serve or settings.additional_config or settings.env or settings.proxy:
                return True
    return bool(value.by_role)


def _simplest_first(axis: str, values: Sequence[Value]) -> list[int]:
    def complexity(index: int) -> tuple[int, ...]:
        value = values[index]
        if axis == "parallel":
            return value.parsed.cards, value.parsed.ep
        if axis in ("sleep", "nz"):
            return (value.parsed,)
        if axis in ("graph", "launcher"):
            return (value.label not in ("eager", "serve"),)
        if axis == "model":
            return (value.parsed.weights_gib or 0,)
        return (len(value.layers),)

    return sorted(range(len(values)), key=complexity)


def _excluded_by_limits(matrix: Matrix, grid: Grid, engine: Engine) -> Iterator[_ExcludedRows]:
    """Yield the rows that `releases:` or `socs:` keeps from this backend."""
    if limit := matrix.layer.settings.rules_out(engine.release, engine.platform.soc):
        yield _ExcludedRows(Kind.UNSUPPORTED, f"{matrix.path.name} {limit}", grid.everything)
    for axis, value, rows in _rows_by_value(matrix, grid):
        for layer in value.layers:
            if limit := layer.settings.rules_out(engine.release, engine.platform.soc):
                yield _ExcludedRows(Kind.UNSUPPORTED, f"{axis} {value.label} {limit}", rows)


def _excluded_without_pair(matrix: Matrix, grid: Grid) -> Iterator[_ExcludedRows]:
    """Yield the rows that have a value for each role, such as p_eager_d_acl, and only one server."""
    for_roles = [(axis, value, rows) for axis, value, rows in _rows_by_value(matrix, grid) if value.by_role]
    pairs = 0
    for axis, value, rows in for_roles:  # `parallel` comes first
        if axis == "parallel":
            pairs |= rows
        else:
            reason = f"{axis} {value.label} needs a layout with a prefiller and a decoder"
            yield _ExcludedRows(Kind.INVALID, reason, rows & ~pairs)


def _excluded_by_rule(matrix: Matrix, grid: Grid, rule: Rule) -> Iterator[_ExcludedRows]:
    """Yield the rows that a rule excludes. It is called once for each combination of the axes it reads."""
    names = list(matrix.axes)
    positions = []
    for position, (axis, axis_values) in enumerate(matrix.axes.items()):
        has_pair = axis == "parallel" and any(value.by_role for value in axis_values)
        if has_pair or any(_is_read(axis, axis_values, what) for what in rule.reads):
            positions.append(position)
    excluded: dict[tuple[Kind, str, _Labels], int] = defaultdict(int)
    for combination in grid.combinations(positions):
        values = {names[position]: matrix.axes[names[position]][index] for position, index in combination}
        for role in _roles_to_ask(rule, values):
            arguments = [_argument(matrix.layer, values, what, role) for what in rule.reads]
            if role and rule.scope == "case" and "parallel" in rule.reads:
                arguments[rule.reads.index("parallel")] = values["parallel"].parsed
            if exclusion := rule.check(*arguments):
                key = exclusion.kind, exclusion.reason, tuple(exclusion.duplicate_of.items())
                excluded[key] |= grid.where(combination)
    for (kind, reason, duplicate_of), rows in excluded.items():
        yield _ExcludedRows(kind, reason, rows, duplicate_of)


def _roles_to_ask(rule: Rule, values: dict[str, Value]) -> Sequence[str]:
    """Return the roles that a rule judges. The empty one stands for a case of one server."""
    is_pair = "parallel" in values and values["parallel"].by_role
    if is_pair:
        return (DECODE,) if rule.scope == "case" else ROLES
    return () if rule.scope == "pair" else ("",)


def _is_read(axis: str, values: Sequence[Value], what: str | tuple[str, ...]) -> bool:
    """Return whether the axis can change this argument of a rule."""
    if isinstance(what, str):
        return what == axis
    layers = [each for value in values for layer in value.layers for each in layer.with_roles]
    return any(layer.settings.lookup(what[:2]) is not UNSET for layer in layers)


def _argument(base: Layer, values: dict[str, Value], what: str | tuple[str, ...], role: str) -> Any:
    """Return one argument of a rule: an axis's value, or a setting after all layers are merged."""
    if isinstance(what, str):
        return values[what].by_role.get(role, values[what].parsed) if what in values else DEFAULTS[what]
    layers = [base]
    for value in values.values():
        layers += value.layers
    layers = [each for layer in layers for each in layer.with_roles if each.role in ("", role)]
    setting: Any = merge_all(layer.settings.lookup(what[:1]) for layer in layers)
    for key in what[1:]:
        if not isinstance(setting, dict):
            return None
        setting = setting.get(key)
    return setting
