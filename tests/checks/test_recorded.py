import json

import pytest

from harness.checks.reference import measure_reference
from harness.checks.workloads import Workloads
from harness.errors import HarnessError
from harness.references import recorded
from harness.references.data import Sample
from harness.testing import FakeServer, make_case

FORMAT_1 = {"format", "source", "noise", "tokens", "logprobs", "samples"}


@pytest.fixture(scope="module")
def good():
    return measure_reference(Workloads(FakeServer()), "a toy")


def test_a_recorded_reference_counts_once_accepted_and_only_for_its_precision(tmp_path, good):
    baselines, case = tmp_path / "baselines", make_case()
    recorded.offer(case, good, tmp_path)
    assert recorded.find(case, baselines) is None
    assert [change.differs for change in recorded.changes(tmp_path, baselines)] == [False]
    [file] = recorded.accept(tmp_path, baselines)
    assert recorded.find(case, baselines).logprobs == good.logprobs
    assert recorded.find(make_case(model={"quantization": "fp8"}), baselines) is None
    file.write_text('{"format": 2}')
    with pytest.raises(HarnessError, match=r"cannot be read: format: "):
        recorded.find(case, baselines)
    file.write_text("<<<<<<< HEAD")
    with pytest.raises(HarnessError, match=r"logprobs-float32\.json cannot be read"):
        recorded.find(case, baselines)
    [change] = recorded.changes(tmp_path, baselines)
    assert change.differs and "cannot be read" in change.description


def test_what_the_first_release_recorded_still_opens_and_can_be_accepted(tmp_path, good):
    for folder in ("baselines", "recorded"):
        (tmp_path / folder / "toy").mkdir(parents=True)
        (tmp_path / folder / "toy/logprobs-float32.json").write_text(good.model_dump_json(include=FORMAT_1))
    assert recorded.find(make_case(), tmp_path / "baselines").logprobs == good.logprobs
    assert recorded.find(make_case(), tmp_path / "baselines", emulated=True) is None
    assert [change.differs for change in recorded.changes(tmp_path, tmp_path / "baselines")] == [False]


@pytest.mark.parametrize(
    ("edit", "words", "differs"),
    [
        (lambda old: {}, "within noise", False),
        (lambda old: {"logprobs": dict.fromkeys(old.logprobs, -1.0), "noise": 9}, "logprobs differ", True),
        (lambda old: {"tokens": old.tokens[::-1]}, "the tokenizer changed", True),
        (lambda old: {"samples": [Sample(tokens=[1], text="")] * 9}, "answers are empty", True),
        (lambda old: {"noise": 0.001}, "would loosen every check", True),
    ],
)
def test_a_new_reference_is_judged_against_the_one_that_it_replaces(tmp_path, good, edit, words, differs):
    recorded.offer(make_case(), good, tmp_path / "first")
    recorded.accept(tmp_path / "first", tmp_path / "baselines")
    recorded.offer(make_case(), good.model_copy(update=edit(good)), tmp_path / "second")
    [change] = recorded.changes(tmp_path / "second", tmp_path / "baselines")
    assert words in change.description
    assert change.differs == differs


@pytest.mark.parametrize("emulated", [True, False])
def test_the_emulated_device_and_a_real_one_share_no_reference(tmp_path, good, emulated):
    recorded.offer(make_case(), good, tmp_path, emulated=emulated)
    [file] = recorded.accept(tmp_path, tmp_path / "baselines")
    assert recorded.find(make_case(), tmp_path / "baselines", emulated=emulated)
    assert recorded.find(make_case(), tmp_path / "baselines", emulated=not emulated) is None
    file.write_text(json.dumps({**json.loads(file.read_text()), "emulated": not emulated}))
    with pytest.raises(HarnessError, match="device, and this run is not"):
        recorded.find(make_case(), tmp_path / "baselines", emulated=emulated)
