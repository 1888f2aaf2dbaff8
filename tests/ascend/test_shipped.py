"""The shipped matrices, and what docs/ascend.md says of them."""

import re
from functools import cache

import pytest

from harness.engines.ascend.release import named_release, release_data
from harness.engines.detect import open_engine
from harness.files import SHIPPED
from harness.matrix.loading import load_matrices
from harness.planning.planner import Planner
from harness.platforms.platform import Options

PAGE = (SHIPPED / "docs" / "ascend.md").read_text()
ROWS = [[cell.strip() for cell in line.split("|")[1:-1]] for line in PAGE.splitlines() if line[:2] == "| "]


@cache
def matrices():
    return [matrix for matrix in load_matrices([SHIPPED / "matrices"]) if matrix.backend == "ascend"]


@cache
def cases(release, tier):
    return (
        Planner(matrices(), open_engine(Options("ascend", release=release, soc="a2")), None).plan(tier).cases
    )


@pytest.mark.parametrize("release", ["0.11.0", "0.23.0", "0.35.0rc1"])
def test_the_pr_tier_is_small_and_has_deepseek_with_ep(release):
    assert len(cases(release, "pr")) <= 12
    assert any("deepseek_ep" in case.keywords for case in cases(release, "pr"))


def test_each_upstream_test_has_its_case_in_the_nightly_tier():
    table = ROWS[ROWS.index(["Upstream test", "Case", "Release"]) + 1 :]
    assert len(table) > 20
    for _, ids, release in table:
        assert set(re.findall("`(.+?)`", ids)) <= {case.id for case in cases(release or "0.23.0", "nightly")}


def test_the_table_of_releases_is_true():
    features = (
        "acl_full acl_both ge nz_variable nz_key nz_1_converts_floats nz_mode_2 reload_weights w4a8_dense a5"
    )
    spans = [[int(minor) for minor in re.findall(r"\b0\.(\d+)", cell)] for cell in ROWS[0][1:]]
    for release in map(named_release, release_data().stacks):
        [column] = [
            index for index, span in enumerate(spans, 1) if span[0] <= release.version.minor <= span[-1]
        ]
        for feature, row in zip(features.split(), ROWS[2:], strict=False):
            assert (row[column] == "yes") == release.has(feature), (str(release), row[0])
