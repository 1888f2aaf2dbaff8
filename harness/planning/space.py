"""One matrix on one release, chip and host: which combinations are valid, and why the rest are not."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.backends.base import Backend
from harness.backends.rules import Kind, Rule
from harness.errors import InputError
from harness.matrix.case import DEFAULTS, Case, Layer, Matrix, Pattern, Value
from harness.matrix.settings import UNSET, merge_all
from harness.planning.cover import MAX_TUPLES, Grid, Row, TooManyTuples, cover


@dataclass(frozen=True)
class Omission:
    reason: str
    count: int
    axes: dict[str, list[str | int]]  # the values among what was left out


@dataclass(frozen=True)
class _ExcludedRows:
    kind: Kind
    reason: str
    rows: int
    duplicate_of: tuple[tuple[str, str | int], ...] = ()


class Space:
    def __init__(self, matrix: Matrix, backend: Backend, rules: Sequence[Rule]) -> None:
        self.matrix = matrix
        self._axes = list(matrix.axes.values())
        self._position = {axis: position for position, axis in enumerate(matrix.axes)}
        self._grid = grid = Grid([len(values) for values in self._axes])
        self._preference = [_simplest_first(axis, values) for axis, values in matrix.axes.items()]
        self._excluded = [found for rule in rules for found in _excluded_by_rule(matrix, grid, rule)]
        self._excluded[:0] = _excluded_by_limits(matrix, grid, backend)
        self._reasons: list[tuple[str, int]] = []  # each row is under the first reason that applies

        self._valid = self._matching({a: [v for v in vs if v.covered] for a, vs in matrix.axes.items()})
        self._leave_out_all(Kind.INVALID)
        for exclude in matrix.excludes:
            self._leave_out(exclude.why or f"excluded at {exclude.place}", self._matching(exclude.values))
        self._leave_out_all(Kind.UNSUPPORTED)
        self._runnable = self._valid
        self._leave_out_all(Kind.EXPECTED_ERROR)
        self._refused = self._rows_of(Kind.EXPECTED_ERROR)
        self._leave_out_duplicates()
        self._unmet_includes = 0
        self._included = [row for include in matrix.includes for row in self._include(include)]
        for row in self._included:
            self._runnable |= grid.only(row)

    def pick(self, tier: str) -> tuple[list[Case], list[Omission]]:
        if tier not in self.matrix.cover:
            return [], []
        given = [row for row in self._included if not self._grid.only(row) & self._refused]
        try:
            covering = cover(self._grid, self._valid, self.matrix.cover[tier], given, self._preference)
        except TooManyTuples:
            cause = f"this cover has over {MAX_TUPLES:,} tuples to hold. Lower it, or split the matrix."
            raise InputError(self.matrix.layer.place("cover", tier), cause, tier) from None
        pinned = dict.fromkeys([*self._included, *(self._refusals() if self.matrix.cover[tier] else ())])
        wanted = ~sum(map(self._grid.only, pinned)) if self.matrix.cover[tier] else self._unmet_includes
        omissions = [self._omission(reason, rows & wanted) for reason, rows in self._reasons]
        cases = [*map(self._case, pinned), *(Case(self.matrix, self._values(row)) for row in covering)]
        return cases, [omission for omission in omissions if omission.count]

    def find(self, case_id: str) -> Case | str | None:
        """The case with this ID, or why it is left out, or None if it is no point of this matrix."""
        parts = case_id.split("-")
        tail = [word for word in parts[len(self._axes) :] if word != "refused"]
        if len(parts) < len(self._axes) or tail != ([self.matrix.name] if self.matrix.name else []):
            return None
        row = []
        for id_part, values in zip(parts, self._axes, strict=False):
            row += [index for index, value in enumerate(values) if value.id_part == id_part]
        if len(row) < len(self._axes):
            return None
        if not (only := self._grid.only(tuple(row))) & self._runnable:
            return next((reason for reason, rows in self._reasons if rows & only), None)
        case = self._case(tuple(row))
        return case if case.id == case_id else f"its ID on this release is {case.id}"

    def simplest(self, labels: Mapping[str, str | int], *, or_refused: bool = False) -> Case | None:
        """The simplest runnable case with these labels."""
        named = {a: [v for v in self.matrix.axes[a] if v.label == label] for a, label in labels.items()}
        rows = self._matching(named) & self._runnable & (-1 if or_refused else ~self._refused)
        return self._case(self._grid.first(rows, self._preference)) if rows else None

    def impossible_pairs(self) -> Iterator[tuple[str, str | int, str, str | int, str]]:
        """Each pair of values that no case can have, with the commonest reason."""
        values = [
            (axis, value.label, rows)
            for (axis, values), having in zip(self.matrix.axes.items(), self._grid.having, strict=True)
            for value, rows in zip(values, having, strict=True)
        ]
        possible = self._valid | sum(map(self._grid.only, set(self._included))) & ~self._refused
        for (axis, label, these), (other, other_label, those) in itertools.combinations(values, 2):
            if axis != other and not (both := these & those) & possible:
                counts = {
                    reason: count for reason, rows in self._reasons if (count := (rows & both).bit_count())
                }
                reason = max(counts, key=counts.__getitem__, default="only an include names this value")
                yield axis, label, other, other_label, reason

    def _include(self, include: Pattern) -> Iterator[Row]:
        """For each combination that it lists, the simplest row that can run."""
        invalid, unsupported = self._rows_of(Kind.INVALID), self._rows_of(Kind.UNSUPPORTED)
        covered = {a: [v for v in values if v.covered] for a, values in self.matrix.axes.items()}
        for values in itertools.product(*include.values.values()):
            rows = self._matching(covered | {a: [v] for a, v in zip(include.values, values, strict=True)})
            if not rows & ~invalid:
                reason = self._first_reason(Kind.INVALID, rows)
                raise InputError(
                    include.place, f"this include could never work: {reason}. Change or remove it."
                )
            if possible := rows & ~invalid & ~unsupported:
                best = possible & self._valid or possible & self._runnable or possible & ~self._refused
                yield self._grid.first(best or possible, self._preference)
            else:
                only = self._grid.only(self._grid.first(rows & ~invalid, self._preference))
                self._unmet_includes |= only
                if not any(only & known for _, known in self._reasons):
                    self._reasons.append((self._first_reason(Kind.UNSUPPORTED, only), only))

    def _refusals(self) -> Iterator[Row]:
        """One row for each model and NZ mode that the engine must refuse, unless an include is one."""
        axes = [self._position[axis] for axis in ("model", "nz") if axis in self._position]
        included = sum(map(self._grid.only, set(self._included)))
        refused = self._refused & self._runnable
        for values in itertools.product(*(range(self._grid.sizes[axis]) for axis in axes)) if refused else ():
            rows = refused & self._grid.where(zip(axes, values, strict=True))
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
        axes = {
            axis: [value.label for value, these in zip(values, having, strict=True) if rows & these]
            for (axis, values), having in zip(self.matrix.axes.items(), self._grid.having, strict=True)
        }
        return Omission(reason, rows.bit_count(), axes)

    def _values(self, row: Row) -> dict[str, Value]:
        return {axis: values[i] for (axis, values), i in zip(self.matrix.axes.items(), row, strict=True)}

    def _case(self, row: Row) -> Case:
        return Case(
            self.matrix, self._values(row), "refusal" if self._grid.only(row) & self._refused else "pass"
        )


def _has_settings(value: Value) -> bool:
    return any(
        layer.settings.serve or layer.settings.additional_config or layer.settings.env
        for layer in value.layers
    )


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


def _excluded_by_limits(matrix: Matrix, grid: Grid, backend: Backend) -> Iterator[_ExcludedRows]:
    if limit := matrix.layer.settings.rules_out(backend.release, backend.soc):
        yield _ExcludedRows(Kind.UNSUPPORTED, f"{matrix.path.name} {limit}", grid.everything)
    for (axis, values), having in zip(matrix.axes.items(), grid.having, strict=True):
        for value, rows in zip(values, having, strict=True):
            for layer in value.layers:
                if limit := layer.settings.rules_out(backend.release, backend.soc):
                    yield _ExcludedRows(Kind.UNSUPPORTED, f"{axis} {value.label} {limit}", rows)


def _excluded_by_rule(matrix: Matrix, grid: Grid, rule: Rule) -> Iterator[_ExcludedRows]:
    read = [
        (position, axis)
        for position, (axis, values) in enumerate(matrix.axes.items())
        if any(_is_read(axis, values, what) for what in rule.reads)
    ]
    positions = [position for position, _ in read]
    rows: dict[tuple[Kind, str, tuple[tuple[str, str | int], ...]], int] = defaultdict(int)
    for indices in itertools.product(*(range(grid.sizes[position]) for position in positions)):
        values = {axis: matrix.axes[axis][index] for (_, axis), index in zip(read, indices, strict=True)}
        if exclusion := rule.check(*(_argument(matrix.layer, values, what) for what in rule.reads)):
            key = exclusion.kind, exclusion.reason, tuple(exclusion.duplicate_of.items())
            rows[key] |= grid.where(zip(positions, indices, strict=True))
    return (
        _ExcludedRows(kind, reason, found, duplicate_of)
        for (kind, reason, duplicate_of), found in rows.items()
    )


def _is_read(axis: str, values: Sequence[Value], what: str | tuple[str, ...]) -> bool:
    if isinstance(what, str):
        return what == axis
    return any(layer.settings.lookup(what[:2]) is not UNSET for value in values for layer in value.layers)


def _argument(base: Layer, values: dict[str, Value], what: str | tuple[str, ...]) -> Any:
    if isinstance(what, str):
        return values[what].parsed if what in values else DEFAULTS[what]
    layers = [base, *(layer for value in values.values() for layer in value.layers)]
    setting: Any = merge_all(layer.settings.lookup(what[:1]) for layer in layers)
    for key in what[1:]:
        setting = setting.get(key) if isinstance(setting, dict) else None
    return setting
