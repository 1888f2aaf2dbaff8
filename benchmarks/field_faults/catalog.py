"""Bugs that vllm-ascend fixed, newest first. README.md beside this file says how they were chosen."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Setup(NamedTuple):
    """The case that a user of the feature would have: only the settings that the bug needs."""

    model: str = "tiny-qwen"
    serve: Mapping[str, Any] = {}
    parallel: str = "tp1"
    sleep: int = 0


class Fault(NamedTuple):
    pull_request: int
    symptom: str
    setup: Setup = Setup()

    @property
    def link(self) -> str:
        return f"https://github.com/vllm-project/vllm-ascend/pull/{self.pull_request}"


def _speculation(method: str, tokens: int, **more: object) -> dict[str, Any]:
    return {"speculative-config": {"method": method, "num_speculative_tokens": tokens, **more}}


# As in matrices/cpu-features.yaml.
_DRAFT = Setup("tiny-qwen-tools", _speculation("draft_model", 3, model="$MODEL/draft"))
_MTP = Setup("tiny-deepseek-mtp", {**_speculation("mtp", 2), "max-num-batched-tokens": 1024})
_NGRAM = _speculation("ngram", 2, prompt_lookup_min=1, prompt_lookup_max=3)
_HYBRID_NGRAM = Setup("tiny-qwen-next", {**_NGRAM, "enable-prefix-caching": False})
_PARSERS = Setup("tiny-qwen-tools")
_WINDOW = Setup("tiny-gemma")

FAULTS = {
    "bad_words_offset": Fault(
        14433, "Under speculation, a bad word of several tokens is generated all the same.", _DRAFT
    ),
    "drafts_always_accepted": Fault(
        13470, "Above temperature 0, every draft token is accepted, whatever its probability.", _DRAFT
    ),
    "thinking_budget_ignored": Fault(13146, "`thinking_token_budget` has no effect.", _PARSERS),
    "expert_loaders_lost": Fault(
        13337, "An online weight update of a mixture of experts with MTP fails.", _MTP._replace(sleep=2)
    ),
    "mixed_grammar_backends": Fault(
        11589, "After one JSON schema, a schema that needs the other grammar backend kills the engine."
    ),
    "block_table_overflow": Fault(
        11466,
        "A hybrid model that speculates crashes when a request nears the context's end.",
        _HYBRID_NGRAM,
    ),
    "reasoning_usage_error": Fault(10645, "With parsers on, chat requests get HTTP 500.", _PARSERS),
    "grammar_never_scheduled": Fault(10559, "A request for structured output waits for ever."),
    "inline_system_refused": Fault(9920, "`/v1/messages` refuses a system message among the others."),
    "drafter_skipped_on_one_rank": Fault(
        10117,
        "Under DP and EP with MTP, the server hangs after a request nears the context's end.",
        _MTP._replace(parallel="dp2_ep"),
    ),
    "sampling_without_top_k": Fault(
        10004, "Sampling crashes the engine if no request of the batch has `top_k`.", Setup(parallel="tp2")
    ),
    "zero_cached_tokens_omitted": Fault(
        9911,
        "Usage has no `prompt_tokens_details` when no token was cached.",
        Setup(serve={"enable-prompt-tokens-details": True}),
    ),
    "empty_tool_calls": Fault(
        9791, "A plain answer has `tool_calls: []`, which clients take for a call.", _PARSERS
    ),
    "drafter_past_its_length": Fault(9221, "MTP crashes when a request reaches the context's end.", _MTP),
    "window_ignored_in_prefill": Fault(
        8508, "A model with a sliding window attends past it in prefill, and its output degrades.", _WINDOW
    ),
    "forced_tool_without_content": Fault(
        8833, "A forced tool call gets HTTP 500 if `max_tokens` ends it during reasoning.", _PARSERS
    ),
    "short_and_long_prompts": Fault(
        8263, "MLA with MTP crashes on a first batch that has a very short and a longer prompt.", _MTP
    ),
    "penalties_miss_the_output": Fault(7789, "Penalties do not count the tokens that were generated."),
    "drafts_verified_as_a_block": Fault(
        7808, "With three or more draft tokens, sampling favours the drafts.", _DRAFT
    ),
    "only_short_prompts": Fault(8029, "MLA with MTP crashes on a prompt no longer than a decode step.", _MTP),
    "logprobs_under_speculation": Fault(
        7861, "Under speculation, asking for logprobs kills the engine.", _DRAFT
    ),
    "one_draft_in_a_wide_batch": Fault(
        7459,
        "MTP with one draft token crashes under many concurrent requests.",
        _MTP._replace(serve={**_MTP.serve, **_speculation("mtp", 1), "max-num-seqs": 64}),
    ),
    "softmax_twice": Fault(6805, "Sampling under speculation draws from a nearly flat distribution.", _MTP),
    "logits_taken_for_probabilities": Fault(
        6685, "Sampling under speculation accepts and rejects the wrong drafts.", _DRAFT
    ),
    "window_output_not_written": Fault(
        6469, "Sliding-window layers give no output in decode steps.", _WINDOW
    ),
    "grammar_in_a_mixed_batch": Fault(6151, "Structured output beside a plain request kills the engine."),
    "greedy_taken_for_random": Fault(
        5417, "Under speculation, a greedy request goes wrong beside one that samples.", _DRAFT
    ),
    "experts_reduced_twice": Fault(
        4562, "A mixture of experts loses accuracy on several cards.", Setup("tiny-qwen-moe", {}, "tp2_ep")
    ),
    "hybrid_slots_overwritten": Fault(
        3572, "The full-attention layers of a hybrid model put out zeros.", Setup("tiny-qwen-next")
    ),
    "drafts_beside_a_prefill": Fault(
        3025, "MLA with MTP fails when drafts are verified in one step with a prefill.", _MTP
    ),
}

_BATCH_SIZE = 15
BATCHES = {
    1 + start // _BATCH_SIZE: list(FAULTS)[start : start + _BATCH_SIZE]
    for start in range(0, len(FAULTS), _BATCH_SIZE)
}
