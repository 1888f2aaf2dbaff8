"""Holds a server to the `proves:` of its case."""

from collections.abc import Iterator

from harness.checks.workloads import Workloads
from harness.engines.evidence import worker_name
from harness.errors import Findings, HarnessError
from harness.matrix.case import Layer
from harness.matrix.features import Features
from harness.matrix.proofs import Proofs
from harness.services.endpoint import missing_capabilities
from harness.services.metrics import Metrics
from harness.services.server import Server


def check_proofs(workloads: Workloads, not_judged: list[str]) -> None:
    """Raise a finding for each thing that the server should show and does not."""
    server = workloads.server
    _ = workloads.load  # so that a counter has had a reason to move, and a log line to appear
    findings = []
    for layer in Features(server.case).proving_layers:
        proofs = layer.settings.proves
        assert proofs
        missing = []
        for name, part in server.parts.items():
            if _is_for(layer, part.case.role):
                where = f" ({name})" if part is not server else ""
                for lack in (*_not_in_log(part, proofs), *_not_in_workers(part, proofs)):
                    missing.append(lack + where)
        if proofs.counter and "metrics" in server.capabilities:
            missing += _not_counted(workloads.client.metrics(), proofs)
        elif proofs.log or proofs.config or proofs.uses:
            not_judged += [f"the counter {name} (the case has no /metrics)" for name in proofs.counter]
        else:
            why = missing_capabilities(server.case)["metrics"]
            raise HarnessError(f"{layer.place('proves')} has only counters, and {why}. Add another proof.")
        for lack in missing:
            findings.append(f"The server does not show what {layer.place('proves')} asks for: {lack}.")
    if findings:
        raise Findings(findings)


def _is_for(layer: Layer, role: str) -> bool:
    """Return whether a role of a pair must show the layer's proofs: not if only the other has settings."""
    own, *blocks = layer.with_roles
    is_shared = any(own.settings.lookup(()).values())
    return is_shared or not (role and blocks) or role in [block.role for block in blocks]


def _not_in_log(server: Server, proofs: Proofs) -> Iterator[str]:
    log = server.read_log() if proofs.log else ""
    for text in proofs.log:
        if text not in log:
            yield f"its log does not contain '{text}'"


def _not_counted(metrics: Metrics, proofs: Proofs) -> Iterator[str]:
    for name in proofs.counter:
        # Any counter may be named, also one that has no series for each DP rank.
        series = metrics.series(name) + metrics.series(f"{name}_total")
        if not series:
            yield f"/metrics has no counter {name}"
        elif not any(value for _, value in series):
            yield f"the counter {name} is still 0"


def _not_in_workers(server: Server, proofs: Proofs) -> Iterator[str]:
    if not (proofs.config or proofs.uses):
        return
    workers = server.gather("npu_matrix_config", *proofs.config)
    if not workers:  # `test_label` counts them
        yield "no worker reported"
    lacking: dict[str, list[str]] = {}
    for worker in workers:
        lacks = [f"the model has no {name}" for name in proofs.uses if name not in worker["classes"]]
        for path, expected in proofs.config.items():
            if path not in worker["values"]:
                lacks.append(f"the config has no {path}")
            elif _as_text(worker["values"][path]) != _as_text(expected):
                lacks.append(f"{path} is {worker['values'][path]!r}, not {expected!r}")
        for lack in lacks:
            lacking.setdefault(lack, []).append(worker_name(worker))
    for lack, names in lacking.items():
        yield f"{lack} (on {'every worker' if len(names) == len(workers) else '; '.join(names)})"


def _as_text(value: object) -> str:
    """Return one spelling for values such as 1, 1.0, "1" and true, which engines store as they please."""
    if isinstance(value, list):
        return str([_as_text(item) for item in value])
    if isinstance(value, int | float) and float(value).is_integer():
        return str(int(value))
    text = str(value).lower()
    return {"true": "1", "false": "0"}.get(text, text)
