from types import SimpleNamespace

import pytest

from harness.checks.label import check_label, layout_mismatches
from harness.errors import Findings
from harness.matrix.parallel import Parallel
from tests.evidence import evidence


def workers(dp, tp, local_experts=None, dtype="bfloat16"):
    return [
        evidence(
            dp_rank=dp_rank,
            rank=rank,
            tp={"rank": rank, "size": tp},
            dp={"rank": 0, "size": dp if local_experts else 1},
            experts=local_experts and {"local": local_experts, "total": 8},
            dtype=dtype,
        )
        for dp_rank in range(dp)
        for rank in range(tp)
    ]


def mismatches(layout, reports):
    return "\n".join(
        layout_mismatches(SimpleNamespace(parallel=Parallel.parse(layout), dtype="bfloat16"), reports)
    )


@pytest.mark.parametrize(
    ("layout", "reports"), [("dp2_tp2", workers(2, 2)), ("dp2_tp2_ep", workers(2, 2, 2))]
)
def test_the_right_workers_leave_no_doubt(layout, reports):
    assert not mismatches(layout, reports)


@pytest.mark.parametrize(
    ("layout", "reports", "words"),
    [
        ("tp1", [], "expected 1 workers, but 0 reported"),
        ("dp2_tp2", workers(1, 2), "expected 4 workers, but 2 reported"),
        ("dp2", workers(1, 1) * 2, "with (DP, PP, TP) ranks [(0, 0, 0), (0, 0, 0)]"),
        ("pp2", workers(1, 2), "expected a PP group of 2, but it is in one of 1"),
        ("tp2_ep", workers(1, 2, 8), "DP rank 0, worker 1: expected EP on, but it holds 8 of 8 experts"),
        ("tp2", workers(1, 2, 4), "expected EP off"),
        ("tp2_ep", workers(1, 2), "no worker has any"),
        ("tp1", workers(1, 1, dtype="float16"), "expected bfloat16, but it computes in float16"),
    ],
)
def test_other_workers_are_named(layout, reports, words):
    assert words in mismatches(layout, reports)


def test_each_mismatch_is_a_finding_of_its_own():
    server = SimpleNamespace(
        read_groups=lambda: [
            ("server", SimpleNamespace(parallel=Parallel(), dtype="float16"), workers(1, 1))
        ],
        engine=SimpleNamespace(verify=lambda case, workers: ["it replayed none", "found ND"]),
    )
    with pytest.raises(Findings) as raised:
        check_label(SimpleNamespace(server=server, single_answers=[]))
    endings = [finding.rpartition(": ")[2] for finding in raised.value.findings]
    assert endings == ["expected float16, but it computes in bfloat16", "it replayed none", "found ND"]
