"""Each feature that the case's settings switch on has taken effect, and is right under concurrency."""

import pytest

from harness.api import (
    Choice,
    Features,
    LogprobComparator,
    Workloads,
    check_adapters,
    check_context_parallel,
    check_grammars,
    check_hybrid_attention,
    check_images,
    check_parsers,
    check_proofs,
    check_rebalancing,
    check_speculation,
    check_speculation_lasts,
    check_verification,
)

speculating = pytest.mark.check(when=lambda case: Features(case).speculation, needs="metrics")


# Early, while the experts are where they started. The later checks then judge a rebalanced server.
@pytest.mark.check(order=21, when=lambda case: Features(case).rebalance_steps, needs="logprobs")
def test_expert_rebalancing(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_rebalancing(workloads, oracle)


@speculating
@pytest.mark.check(order=22)
def test_speculation(workloads: Workloads, oracle: LogprobComparator, reference_choice: Choice) -> None:
    check_speculation(workloads, oracle, reference_choice)


@speculating
@pytest.mark.check(order=51, needs="logprobs")
def test_speculated_answers(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_verification(workloads, oracle)


@pytest.mark.check(order=52, when=lambda case: Features(case).adapters, needs={"api_server", "logprobs"})
def test_adapters(workloads: Workloads, oracle: LogprobComparator, reference_choice: Choice) -> None:
    check_adapters(workloads, oracle, reference_choice.reference)


@pytest.mark.check(order=53, needs={"api_server", "logprobs", "structured_output"})
def test_structured_output(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_grammars(workloads, oracle)


@pytest.mark.check(
    order=54, when=lambda case: Features(case).tools or Features(case).reasoning, needs="api_server"
)
def test_tools_and_reasoning(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_parsers(workloads, oracle)


@pytest.mark.check(
    order=55, when=lambda case: Features(case).images, needs={"api_server", "metrics", "prompt_logprobs"}
)
def test_images(workloads: Workloads, oracle: LogprobComparator, reference_choice: Choice) -> None:
    check_images(workloads, oracle, reference_choice.reference)


@pytest.mark.check(order=56, when=lambda case: case.model.hybrid, needs="logprobs")
def test_hybrid_attention(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_hybrid_attention(workloads, oracle)


@pytest.mark.check(order=57, when=lambda case: Features(case).context_parallel, needs="logprobs")
def test_context_parallel(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_context_parallel(workloads, oracle)


@pytest.mark.check(order=75, when=lambda case: Features(case).proving_layers)
def test_proofs(workloads: Workloads, not_judged: list[str]) -> None:
    check_proofs(workloads, not_judged)


@speculating
@pytest.mark.check(order=78)
def test_speculation_lasts(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_speculation_lasts(workloads, oracle)


# Level 2 discards the drafter's weights, and the calls that load a checkpoint do not bring them back.
@speculating
@pytest.mark.check(order=85, when=lambda case: case.sleep == 1)
def test_speculation_after_waking(workloads: Workloads, oracle: LogprobComparator) -> None:
    check_speculation_lasts(workloads, oracle)
