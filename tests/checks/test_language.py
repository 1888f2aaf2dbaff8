import pytest

from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.references.language import check_language
from harness.testing import FakeServer, make_case

PASSAGE_TOKENS = 230
TRAINED, GIBBERISH = -0.6, -3.0  # the logprob of one character


def judge(folder, first, copy, *, tasks=("gsm8k",), size=10**9, context=1024, **serve):
    """Return what was not judged."""
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(size)
    case = make_case(model={"tasks": [{"name": name} for name in tasks]}, serve=serve)
    server = FakeServer(case, max_model_len=context)
    server.model_path = folder
    workloads, oracle = Workloads(server), LogprobComparator(0.02, {})

    def prompt_logprobs(sequences, rank):
        return [[first] * PASSAGE_TOKENS + [copy] * (len(sequences[0]) - 1 - PASSAGE_TOKENS)]

    workloads.client.prompt_logprobs = prompt_logprobs
    check_language(workloads, oracle)
    return oracle.not_judged


@pytest.mark.parametrize("tasks", [(), ("gsm8k",)])
def test_a_model_that_reads_and_copies_is_more_than_self_consistent(tmp_path, tasks):
    assert judge(tmp_path, TRAINED, -0.05, tasks=tasks) == []


@pytest.mark.parametrize(("first", "copy"), [(GIBBERISH, -0.05), (TRAINED, TRAINED), (float("nan"), 0)])
def test_a_model_with_tasks_must_read_and_copy(tmp_path, first, copy):
    with pytest.raises(AssertionError, match="does not read like a trained one"):
        judge(tmp_path, first, copy)


@pytest.mark.parametrize(
    "excuse",
    [
        {"tasks": ()},
        {"size": 10**6},
        {"context": 256},
        {"load-format": "dummy"},
        {"hf-overrides": {"num_hidden_layers": 2}},
    ],
)
def test_where_that_cannot_apply_the_verdict_says_so(tmp_path, excuse):
    assert judge(tmp_path, GIBBERISH, GIBBERISH, **excuse) == ["self-consistent only"]
