"""Which cases and matrices have dead settings."""

from collections.abc import Sequence

from harness.backends.base import Backend
from harness.lint.finding import Finding
from harness.matrix.case import Case, Layer, Matrix


def findings_by_case(backend: Backend, cases: Sequence[Case]) -> dict[str, list[Finding]]:
    """By case ID, for the cases that would be launched with a dead setting."""
    found = backend.lint(list(dict.fromkeys(layer for case in cases for layer in case.layers)))
    touched = {
        case.id: [f for layer in case.layers for f in found.get(layer, []) if _is_in_force(f, case)]
        for case in cases
    }
    return {case_id: findings for case_id, findings in touched.items() if findings}


def findings_in(backend: Backend, matrices: Sequence[Matrix]) -> list[Finding]:
    """Passes over what `releases:` or `socs:` keeps from this release and chip."""

    def applies(layer: Layer) -> bool:
        return not layer.settings.rules_out(backend.release, backend.soc)

    layers: list[Layer] = []
    for matrix in (matrix for matrix in matrices if applies(matrix.layer)):
        values = (value for axis in matrix.axes.values() for value in axis if all(map(applies, value.layers)))
        layers += [matrix.layer, *(layer for value in values for layer in value.layers)]
    return [finding for findings in backend.lint(layers).values() for finding in findings]


def _is_in_force(finding: Finding, case: Case) -> bool:
    """A higher layer may have taken the setting away with a null."""
    if finding.key in {**case.env, **case.serve, **case.additional_config}:
        return True
    value: object = case.additional_config
    for key in finding.key.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value is not None
