"""The server computes the model, whatever it is sent."""

import pytest

from harness.api import (
    Choice,
    LogprobComparator,
    Reference,
    Workloads,
    check_chat_and_streaming,
    check_draining_batch,
    check_language,
    check_load,
    check_logprobs,
    check_long_prompts,
    check_prefix_cache,
    check_ranks_agree,
    check_samples,
    check_single_requests,
)


@pytest.mark.check(order=20, needs="logprobs")
def test_logprobs(
    workloads: Workloads, oracle: LogprobComparator, reference: Reference, reference_choice: Choice
) -> None:
    if reference_choice.lost:
        oracle.measured["no reference from transformers"] = reference_choice.lost
        oracle.not_judged.append("logprobs against transformers")
    check_logprobs(workloads, oracle, reference)
    if not reference_choice.independent:
        check_language(workloads, oracle)


@pytest.mark.check(order=25)
def test_lone_request(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_single_requests(workloads, oracle)


@pytest.mark.check(order=30)
def test_load(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_load(workloads, oracle)


@pytest.mark.check(order=32, needs="logprobs")
def test_sound_answers(workloads: Workloads, oracle: LogprobComparator, reference: Reference) -> None:
    check_samples(workloads, oracle, reference)


@pytest.mark.check(order=35)
def test_draining_batch(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_draining_batch(workloads, oracle)


@pytest.mark.check(
    order=38,
    when=lambda case: case.expect == "pass" and case.parallel.dp > 1,
    needs={"logprobs", "rank_prompt_logprobs"},
)
def test_ranks(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_ranks_agree(workloads, oracle)


@pytest.mark.check(order=40, needs="logprobs")
def test_prefix_cache(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_prefix_cache(workloads, oracle)


@pytest.mark.check(order=42, needs="logprobs")
def test_long_prompts(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_long_prompts(workloads, oracle)


@pytest.mark.check(order=45, needs={"chat", "logprobs", "streaming"})
def test_chat_and_streaming(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_chat_and_streaming(workloads, oracle)
