"""`npu-matrix offer`: the baselines of a recording that was split into shards."""

import shutil

import pytest

from harness.cli.main import main
from harness.results.record import case_folder
from tests.accuracy.test_baselines import record  # noqa: F401


@pytest.fixture
def offer(bench, record, capsys):  # noqa: F811
    def offer(*counts):
        """Offer one shard for each count of wrong answers."""
        shards = bench.folder / "shards"
        shutil.rmtree(shards, ignore_errors=True)
        for count in counts:
            run = record(count)
            name = run.cases[0].id
            shutil.copytree(case_folder(bench.folder / "run", name), case_folder(shards / name, name))
            run.save(shards / name)
        code = main(["offer", str(shards), f"--baselines={bench.baselines}"])
        return code, "".join(capsys.readouterr())

    return offer


def test_shards_must_agree_and_a_lower_baseline_is_marked_for_review(bench, offer):
    code, text = offer(2, 30)
    assert (code, bench.baselines.exists()) == (2, False)
    assert "would share a baseline, but disagree" in text

    code, text = offer(2, 3)
    assert (code, "none -> 0.9500" in text, "REVIEW" in text) == (0, True, False)

    code, text = offer(4)
    assert (code, "0.9500 -> 0.9000" in text, "REVIEW" in text) == (0, True, True)
    assert bench.check(bench.server(limit=40))[0].baseline == 0.9
