"""The faults. Each is one edit of vllm-ascend 0.23.0.post1, with the case that should show it."""

from dataclasses import dataclass

RELEASE = "0.23.0.post1"


@dataclass(frozen=True)
class Fault:
    name: str
    upstream: str  # the change that fixed it, or its report
    case: str
    expected: str  # words in the message that point at the cause
    file: str = ""  # under vllm_ascend/; none if the release still has the fault
    pattern: str = ""
    replacement: str = ""


FAULTS = (
    Fault(
        "buffers_lost_at_level_2",
        upstream="pull/1376",
        case="tiny_qwen-tp2-eager-sleep2-nz0-serve",
        expected="cos_sin_cache",
        file="worker/worker.py",
        pattern=r"if level == 2:",
        replacement="if False:",
    ),
    Fault(
        "nz_guard_removed",
        upstream="pull/4019",
        case="tiny_qwen_w8a8-tp2-eager-sleep1-nz1-serve-refused",
        expected="woke with NZ weights",
        file="worker/worker.py",
        pattern=r"if nz_mode:",
        replacement="if False:",
    ),
    Fault(
        "weight_nz_mode_ignored",
        upstream="the move from VLLM_ASCEND_ENABLE_NZ to weight_nz_mode",
        case="tiny_deepseek_bf16-tp2-eager-sleep0-nz2-serve",
        expected="nz 2 was asked for, but its NZ mode is 1",
        file="ascend_config.py",
        pattern=r"self\.weight_nz_mode = ",
        replacement="self.weight_nz_mode = 1\n        _ = ",
    ),
    Fault(
        "experts_transposed_at_level_1",
        upstream="issues/11548",
        case="tiny_qwen_moe-tp2_ep-eager-sleep1-nz0-serve",
        expected="do not fit expert weights",
    ),
    Fault(
        "experts_transposed_when_the_kv_cache_wakes",
        upstream="pull/5567",
        case="tiny_qwen_moe-tp2_ep-eager-sleep2-nz0-serve",
        expected="do not fit expert weights",
        file="worker/worker.py",
        pattern=r'(quant_config is None) and \(tags is None or "weights" in tags\)',
        replacement=r"\1",
    ),
    Fault(
        "padded_query_longer_than_its_requests",
        upstream="pull/4518",
        case="tiny_qwen-tp2-acl_full-sleep0-nz0-serve",
        expected="actual_seq_lengths",
        file="worker/model_runner_v1.py",
        pattern=r"if query_start_loc\.np\[num_reqs_padded\] < num_tokens_padded:",
        replacement="if False:",
    ),
    Fault(
        "stale_slots_in_a_padded_batch",
        upstream="pull/3482",
        case="tiny_deepseek_bf16-tp2-acl_decode-sleep0-nz0-serve",
        expected="batch",
        file="worker/model_runner_v1.py",
        pattern=r"slot_mapping\[num_tokens:num_tokens_padded\]\.fill_\(-1\)",
        replacement="pass",
    ),
    Fault(
        "decode_graph_padded_as_a_full_one",
        upstream="pull/7460",
        case="tiny_qwen-tp2-acl_decode-sleep0-nz0-serve",
        expected="actual_seq_lengths",
        file="worker/model_runner_v1.py",
        pattern=r"(runtime_mode == CUDAGraphMode\.FULL) and \\\s+self\.\S+ == CUDAGraphMode\.FULL:",
        replacement=r"\1:",
    ),
    Fault(
        "full_graph_takes_a_mixed_batch_for_a_uniform_one",
        upstream="pull/9863",
        case="tiny_qwen-tp2-acl_full-sleep0-nz0-serve",
        expected="actual_seq_lengths",
        file="worker/model_runner_v1.py",
        pattern=r"(uniform_decode_query_len)\s+and self\.\S+ != CUDAGraphMode\.FULL",
        replacement=r"\1",
    ),
    Fault(
        "w8a8_experts_need_an_ep_group",
        upstream="pull/9908",
        case="tiny_qwen_moe_w8a8-tp2-eager-sleep0-nz0-serve",
        expected="expert parallel group",
        file="quantization/methods/w8a8_dynamic.py",
        pattern=r"(QuantType\.W8A8\s+def __init__\(self\):\n)",
        replacement=r"\1        from vllm.distributed import get_ep_group\n        get_ep_group()\n",
    ),
)
