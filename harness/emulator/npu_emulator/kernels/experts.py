"""Mixture of experts as A2 runs it below 16 ranks: each rank gets every token for its own experts."""

from typing import Any

import torch
from torch import Tensor

from npu_emulator import require_emulated
from npu_emulator.kernels.basic import npu_swiglu
from npu_emulator.kernels.quantization import npu_dynamic_quant
from npu_emulator.kernels.registry import extension_kernel, kernel, kernel_with_shapes, operator

_ROWS_PER_GROUP = 1  # a `group_list_type`; type 0 lists where each group ends
_UNQUANTIZED, _QUANTIZE_EACH_TOKEN = -1, 1  # values of `quant_mode`


@operator(
    "(Tensor x, int k, int k_group, int group_count, int group_select_mode, int renorm, int norm_type,"
    " bool out_flag, float routed_scaling_factor, float eps, Tensor? bias_opt=None)"
    " -> (Tensor, Tensor, Tensor)",
    "_C_ascend",
)
def moe_gating_top_k(
    x: Tensor,
    k: int,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
    bias_opt: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    require_emulated(group_count == 1, "moe_gating_top_k with groups of experts")
    is_sigmoid = norm_type == 1
    scores = x.float().sigmoid() if is_sigmoid else x.float().softmax(-1)
    biased = scores if bias_opt is None else scores + bias_opt
    chosen = biased.topk(k).indices
    weights = scores.gather(-1, chosen)
    if renorm or is_sigmoid:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), chosen.int(), scores


@kernel
def npu_moe_gating_top_k(
    x: Tensor, *, bias: Tensor | None = None, out_flag: bool = False, **options: Any
) -> tuple[Tensor, ...]:
    return moe_gating_top_k(x, bias_opt=bias, out_flag=out_flag, **options)


@kernel
def npu_moe_gating_top_k_softmax(x: Tensor, finished: None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    weights, chosen = x.float().softmax(-1).topk(k)
    rows = torch.arange(x.shape[0] * k, dtype=torch.int32, device=x.device).view(k, -1).T
    return weights.to(x.dtype), chosen.int(), rows.contiguous()


@extension_kernel
def npu_moe_init_routing_custom(
    x: Tensor,
    expert_idx: Tensor,
    *,
    active_num: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    active_expert_range: list[int],
    quant_mode: int,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the rows sorted by expert, where each choice went (-1: another rank), counts and scales."""
    require_emulated(
        quant_mode in (_UNQUANTIZED, _QUANTIZE_EACH_TOKEN), f"Routing in quant_mode {quant_mode}"
    )
    require_emulated(expert_tokens_num_type == _ROWS_PER_GROUP, "Routing with this expert_tokens_num_type")
    first, end = active_expert_range
    chosen = expert_idx.flatten().long()
    is_local = (first <= chosen) & (chosen < end)
    order = chosen.masked_fill(~is_local, end).argsort(stable=True)
    places = order.argsort().masked_fill(~is_local, -1)
    counts = torch.bincount(chosen[is_local] - first, minlength=end - first)
    if quant_mode == _QUANTIZE_EACH_TOKEN:
        x, scale = npu_dynamic_quant(x)
    elif scale is None:
        scale = torch.zeros(len(x))
    tokens = order // expert_idx.shape[1]
    return x[tokens], places.int(), counts, scale[tokens]


@kernel
def npu_moe_init_routing_v2(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    return npu_moe_init_routing_custom(*args, **options)


@kernel
def npu_moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor) -> Tensor:
    rows = permuted_tokens[sorted_indices.long()].view(*probs.shape, -1)
    # Under EP, vllm-ascend points a choice of another rank's expert at row 1, with a weight of 0. That row
    # may be padding made from memory that was never written, and 0 times NaN would then spoil every token.
    weights = probs[..., None]
    return (rows.float() * weights).masked_fill(weights == 0, 0).sum(1).to(rows.dtype)


def _grouped_shapes(
    x: list[Tensor], weight: list[Tensor], output_dtype: Any = None, **_: Any
) -> list[Tensor]:
    return [x[0].new_empty((x[0].shape[0], weight[0].shape[2]), dtype=output_dtype)]


@kernel_with_shapes(_grouped_shapes)
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: Tensor,
    group_list_type: int,
    split_item: int = 2,
    group_type: int = 0,
    bias: None = None,
    scale: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    output_dtype: Any = None,
) -> list[Tensor]:
    require_emulated(len(weight) == 1 and bias is None, "npu_grouped_matmul with a bias or a list of weights")
    rows, matrices = x[0], weight[0]
    if rows.shape[1] != matrices.shape[1]:
        # The name is that of CANN's operator, which refuses these shapes too.
        raise RuntimeError(
            f"aclnnGroupedMatmul: the rows have {rows.shape[1]} columns, "
            f"which do not fit expert weights of shape {list(matrices.shape)}."
        )
    ends = group_list.cumsum(0) if group_list_type == _ROWS_PER_GROUP else group_list
    output = torch.zeros(len(rows), matrices.shape[2], dtype=torch.float32)
    start = 0
    for expert, end in enumerate(ends.tolist()):
        output[start:end] = rows[start:end].float() @ matrices[expert].float()
        if scale is not None:
            output[start:end] *= scale[0][expert]
        start = end
    if per_token_scale is not None:
        output *= per_token_scale[0][:, None]
    return [output.to(output_dtype or rows.dtype)]


@extension_kernel
def grouped_matmul_swiglu_quant_weight_nz(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    group_list: Tensor,
    bias: None = None,
    swiglu_limit: float = 0.0,
) -> tuple[Tensor, Tensor, None]:
    require_emulated(bias is None and not swiglu_limit, "Quantized experts with a bias or a SwiGLU limit")
    scales = {"scale": [weight_scale], "per_token_scale": [x_scale], "output_dtype": torch.float32}
    [product] = npu_grouped_matmul([x], [weight], group_list=group_list, group_list_type=0, **scales)
    quantized, scale = npu_dynamic_quant(npu_swiglu(product))
    return quantized, scale, None


@kernel
def npu_grouped_matmul_swiglu_quant(**arguments: Any) -> tuple[Tensor, Tensor, None]:
    return grouped_matmul_swiglu_quant_weight_nz(**arguments)


# GE's models route with the next three. Their choices are numbered rank by rank, not token by token.


@kernel
def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    experts, order = expert_idx.flatten().sort(stable=True)
    choices = row_idx.flatten()[order].long()
    return x[choices % x.shape[0]], choices.argsort().int(), experts


@kernel
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    experts = torch.arange(num_expert, device=sorted_expert_for_source_row.device)
    return (sorted_expert_for_source_row[None] <= experts[:, None]).sum(1).int()


@kernel
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: None,
    skip2: None,
    bias: None,
    scales: Tensor,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor,
) -> Tensor:
    tokens, choices = scales.shape
    rows = expanded_permuted_rows[expanded_src_to_dst_row.long()].view(choices, tokens, -1)
    return (rows.float() * scales.T[..., None]).sum(0).to(rows.dtype)
