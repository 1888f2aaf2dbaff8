"""Each fault, the case that it is put into, and what the report must then say."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Fault(NamedTuple):
    worker: str  # a class in injected/faulty_workers.py, or MODULE.CLASS
    check: str  # the check that must fail...
    says: str  # ...with a message that matches this
    model: str = "tiny-qwen"
    parallel: str = "tp1"
    graph: str = "eager"
    sleep: int = 0
    serve: Mapping[str, Any] = {}
    tier: str = "pr"


# tiny-deepseek with the YaRN settings taken out of its config.json.
PLAIN_ROPE = "tiny-deepseek-plain-rope"

_WEIGHTS = "differ from the start, so suspect the weights, their layout"

_ADAPTER = {
    "enable-lora": True,
    "lora-modules": ["one=$MODEL/adapter-1"],
    "max-lora-rank": 8,
    "lora-target-modules": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
}

FAULTS = {
    "layout_on_tp_rank": Fault("WrongLayoutOnOneTpRank", "test_logprobs", _WEIGHTS, parallel="tp2"),
    "layout_in_bf16": Fault("WrongLayout", "test_logprobs", _WEIGHTS, model="smollm2-135m"),
    "swapped_rows_in_bf16": Fault(
        "SwappedRows", "test_logprobs", "suspect the weights", model="smollm2-135m"
    ),
    "bad_dp_rank": Fault("OneBadDpRank", "test_ranks", "DP rank 1 differ", parallel="dp2"),
    "swapped_experts": Fault("SwappedExperts", "test_logprobs", _WEIGHTS, "tiny-qwen-moe", "tp2_ep"),
    "decode_only": Fault("WrongInDecode", "test_lone_request", "decode steps look wrong"),
    "under_load": Fault("WrongUnderLoad", "test_load", "under load"),
    "one_batch_size": Fault("WrongAtOneBatchSize", "test_draining_batch", "a draining batch"),
    "past_a_length": Fault("ShortRotaryCache", "test_logprobs", "agree up to position 385"),
    "one_token_chunk": Fault("WrongInOneTokenChunk", "test_long_prompts", "suspect chunked prefill"),
    "cache_hit": Fault("WrongOnCacheHit", "test_prefix_cache", "a prefix cache hit"),
    "silently_eager": Fault("SilentlyEager", "test_label", "it runs eagerly", graph="compile"),
    "silently_no_ep": Fault("SilentlyWithoutEp", "test_label", "expected EP on", "tiny-qwen-moe", "tp2_ep"),
    "hang": Fault("HangsUnderLoad", "test_load", "(?s)no progress.*Stacks"),
    "idle_sleep": Fault("SleepsNot", "test_waking", "The sleep did nothing", sleep=1),
    "wrong_sleep_level": Fault("SleepsAtLevelOne", "test_waking", "no level 2 sleep", sleep=2),
    "skipped_reload": Fault("SkipsReload", "test_waking", "tensors were not restored", sleep=2),
    "lost_buffer": Fault("LosesBuffer", "test_waking", "not restored: .*cos_sin_cache", sleep=2),
    "stale_weight_copy": Fault("KeepsOldCopy", "test_waking", "an old copy of the weights", sleep=1),
    "greedy_beside_random": Fault(
        "faulty_requests.GreedyGetsShortlistIndex",
        "test_sampling",
        "a greedy request must get the best token",
    ),
    "abort_keeps_blocks": Fault(
        "Healthy",
        "test_aborts",
        "Aborted requests do not give their blocks back",
        serve={"scheduler-cls": "faulty_requests.KeepsAbortedBlocks"},
    ),
    "resume_loses_output": Fault(
        "faulty_requests.ForgetsOutputOnResume", "test_preemption", "answers after preemption differ"
    ),
    "lora_skips_layers": Fault(
        "faulty_requests.AdapterSkipsLayers",
        "test_adapters",
        "which layers get the adapter",
        parallel="tp2",
        serve=_ADAPTER,
    ),
    "grammar_rows_unsorted": Fault(
        "faulty_requests.MasksInSchedulerOrder", "test_structured_output", "which row gets which mask"
    ),
    "rebalance_keeps_old_map": Fault(
        "faulty_requests.MovesExpertsWithoutMap",
        "test_soak",
        "such as a rebalance of experts",
        "tiny-qwen-moe",
        "tp2_ep",
        tier="nightly",
    ),
    "pp_waits_on_chunk": Fault(
        "faulty_requests.LastStageWaitsOnChunk",
        "test_logprobs",
        "(?s)no progress.*suspect chunked prefill",
        parallel="pp2",
    ),
    "drafts_in_batch": Fault(
        "faulty_features.WrongDraftsInBatch", "test_speculation", "in a batch", "tiny-eagle"
    ),
    "later_drafts": Fault(
        "faulty_features.WrongLaterDrafts", "test_speculation", "baseline.*position 2 fell", "tiny-eagle"
    ),
    "drafter_wears_out": Fault(
        "faulty_features.DrafterWearsOut", "test_speculation_lasts", "at the end", "tiny-eagle"
    ),
    "sampled_drafts": Fault(
        "faulty_features.AcceptsSampledDrafts", "test_speculated_answers", "change the odds", "tiny-draft"
    ),
    "cache_ignores_adapter": Fault(
        "faulty_features.CacheIgnoresAdapter", "test_adapters", "cache", "tiny-lora"
    ),
    "cache_ignores_pixels": Fault(
        "faulty_features.CacheIgnoresPixels", "test_images", "ignores the pixels", "tiny-idefics"
    ),
    "image_after_chunk": Fault(
        "faulty_features.WrongImageAfterChunk", "test_images", "chunk", "tiny-idefics"
    ),
    "state_on_cache_hit": Fault(
        "faulty_features.ForgetsStateOnCacheHit",
        "test_hybrid_attention",
        "sent again.*recurrent state",
        "tiny-qwen-next",
    ),
    # Not injected: three bugs that vLLM 0.32.0 has on the CPU.
    "real_plain_rope": Fault("Healthy", "test_logprobs", "differ from the start", PLAIN_ROPE),
    "real_expert_reload": Fault(
        "StockReload", "test_waking", "restored: .*w13_weight", "tiny-qwen-moe", sleep=2
    ),
    "real_lone_token": Fault(
        "StockTokenSplit", "test_lone_request", "decode steps look wrong", "tiny-deepseek", "dp2_tp2_ep"
    ),
}


def settings(fault: Fault) -> dict[str, Any]:
    worker = fault.worker if "." in fault.worker else f"faulty_workers.{fault.worker}"
    return {"serve": {"worker-cls": worker, **fault.serve}}


def control_settings(model: str) -> dict[str, Any]:
    """Those of a server without a fault. For plain RoPE that means going around vLLM's kernel."""
    without_kernel = {"compilation-config": {"custom_ops": ["all", "-rotary_embedding"]}}
    return {
        "serve": {"worker-cls": "faulty_workers.Healthy", **(without_kernel if model == PLAIN_ROPE else {})}
    }
