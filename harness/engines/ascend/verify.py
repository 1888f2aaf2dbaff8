"""Compare what each worker reported (`npu_matrix_engine.ascend`) with the case's label."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from harness.engines.ascend.release import CUDAGRAPH_MODES, Release
from harness.engines.evidence import AscendEvidence, Evidence
from harness.matrix.case import Case

# FRACTAL_NZ and its variants, in torch_npu/npu/_format.py.
NZ_FORMATS = (29, 50, 51, 52, 53, 54)


def verify_workers(case: Case, workers: Sequence[Evidence], release: Release, soc: str) -> list[str]:
    """Return each mismatch once, with the workers that have it."""
    if not workers:
        return ["no worker left evidence of its graph mode and weight format"]
    mismatches: dict[str, list[Evidence]] = defaultdict(list)
    for worker in workers:
        if report := worker.ascend:
            found = [*_graph_mismatches(case.graph, report), *_nz_mismatches(case.nz, report, release, soc)]
        else:
            found = ["no evidence that it runs on an NPU, so its graph mode and weight format are unproven"]
        for mismatch in found:
            mismatches[mismatch].append(worker)
    return [f"{_who(found_in, len(workers))}: {mismatch}" for mismatch, found_in in mismatches.items()]


def converts(dtype: str, mode: int, release: Release, soc: str) -> bool | None:
    """Return whether a linear layer of this dtype becomes NZ, or None for packed and FP8 weights."""
    if dtype == "float32":
        return False
    if soc == "310p" and release.has("310p_always_nz"):
        return True
    if dtype in ("bfloat16", "float16"):
        if release.has("nz_mode_2"):
            return mode == 2
        return mode > 0 and release.has("nz_1_converts_floats")
    return mode > 0 if dtype == "int8" else None


def _graph_mismatches(graph: str | None, report: AscendEvidence) -> Iterator[str]:
    if graph is None:
        return
    expected, seen = CUDAGRAPH_MODES[graph], report.graph_mode
    replays = ", ".join(f"{count} {kind}" for kind, count in report.replays.items())
    decode = "PIECEWISE" if expected == "PIECEWISE" else "FULL"
    if graph == "ge" and not report.ge_graphs:
        yield f"graph ge expects a compiled GE graph, but there is none (its ACL graph mode is {seen})"
    elif graph != "ge" and report.ge_graphs:
        yield f"graph {graph} expects no GE graph, but one was compiled"
    elif seen != expected:
        yield f"graph {graph} expects ACL graph mode {expected}, but it runs {seen}"
    elif expected == "NONE":
        if replays:
            yield f"graph {graph} expects no ACL graph to be replayed, but some were ({replays})"
    elif decode not in report.replays:
        yield f"graph {graph} expects decoding to replay {decode} graphs, but it replayed {replays or 'none'}"


def _nz_mismatches(mode: int | None, report: AscendEvidence, release: Release, soc: str) -> Iterator[str]:
    if mode is None:
        return
    if report.nz_mode != mode:
        yield f"nz {mode} was asked for, but its NZ mode is {report.nz_mode}"
    if not report.linear_layers:
        yield f"nz {mode} is unproven: it reported the format of no linear layer"
    for layer in report.linear_layers:
        is_nz = layer.format in NZ_FORMATS
        if converts(layer.dtype, mode, release, soc) == (not is_nz):
            expected, seen = ("ND", "NZ") if is_nz else ("NZ", "ND")
            others = f" and {layer.count - 1} more" if layer.count > 1 else ""
            yield (
                f"nz {mode} expects {layer.dtype} weights in {expected} format, "
                f"but found {seen} (format {layer.format}) in {layer.name}{others}"
            )


def _who(workers: list[Evidence], total: int) -> str:
    return "every worker" if len(workers) == total else "; ".join(worker.name for worker in workers)
