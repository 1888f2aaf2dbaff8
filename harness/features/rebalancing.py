"""EPLB: experts move between ranks, and the model stays what it was."""

from functools import partial

from harness.checks.client import CompletionClient
from harness.checks.logprobs import LogprobComparator
from harness.checks.workloads import Workloads
from harness.errors import require
from harness.matrix.features import Features
from harness.services.threads import at_once

_STEPS = 32  # of each round of requests
_SCORED_TOKENS = 256
_SPARE_STEPS = 128  # experts move one layer in each step, once the plan is made
_INTERVALS = 2


def check_rebalancing(workloads: Workloads, oracle: LogprobComparator) -> None:
    """Run the engine until its experts have moved, and check the answers on the way and afterwards."""
    server, rank = workloads.server, workloads.ranks[0]
    passage = workloads.excerpt(0, _SCORED_TOKENS)
    [before] = workloads.client.prompt_logprobs([passage], rank)
    maps = _expert_maps(workloads)
    require(any(maps), "The case switches EPLB on, but no worker has a table of where its experts are.")

    features = Features(server.case)
    # A step that accepts drafts makes several tokens.
    tokens_per_step = 1 + int(features.speculation.get("num_speculative_tokens", 0))
    length = min(_STEPS * tokens_per_step, len(workloads.document) // 2)
    most_steps = _INTERVALS * features.rebalance_steps + _SPARE_STEPS
    advice = (
        "EPLB was moving experts. Suspect weights, scales and routing tables that are not moved together."
    )
    steps, moved = 0, False
    while steps < most_steps:
        # One token again and again loads a few experts, so that the balancer has a reason to act.
        prompt = workloads.excerpt(steps // _STEPS // 4 % len(passage), 1) * 32
        client = CompletionClient(server)
        answers = at_once([partial(client.generate, [prompt] * 2, length, one) for one in workloads.ranks])
        steps += length // tokens_per_step
        previous, maps = maps, _expert_maps(workloads)
        moved = moved or maps != previous
        if moved:
            oracle.require_consistent(client, answers[0][:1], "an answer while experts moved", advice)
            if maps == previous:
                break
    oracle.measured["steps"] = steps
    require(
        moved, f"No expert moved in {steps} steps, though EPLB should act every {features.rebalance_steps}."
    )
    [after] = workloads.client.prompt_logprobs([passage], rank)
    oracle.require_close(oracle.diff(after, before), "a passage after experts moved", "those before", advice)


def _expert_maps(workloads: Workloads) -> list[list[int]]:
    return [worker["checksums"] for worker in workloads.server.gather("npu_matrix_expert_maps")]
