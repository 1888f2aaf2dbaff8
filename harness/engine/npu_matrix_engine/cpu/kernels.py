"""Changes to how vLLM runs linear, expert and LoRA layers on the CPU."""

from __future__ import annotations

import functools
from typing import Any

import torch
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

_HAS_HALF_ARITHMETIC = torch.cpu.get_capabilities().get("avx512_bf16", False)
_FEW_ROWS = 3  # up to which widening a weight costs more than it saves
_WIDENED_ELEMENTS = 1 << 20  # at a time, so that they stay in the processor's cache

_dispatch_stock_gemm = utils.dispatch_cpu_unquantized_gemm


@functools.cache
def install() -> None:
    utils.dispatch_cpu_unquantized_gemm = _use_plain_weight
    CPUUnquantizedExperts.apply = _heeding_expert_map(CPUUnquantizedExperts.apply)
    MoERunner._select_forward = _opaque_experts
    lora_ops.bgmv_shrink = punica_cpu.bgmv_shrink = _sparing_base_rows(lora_ops.bgmv_shrink)


def _use_plain_weight(layer: Any, remove_weight: bool) -> None:
    """Stock vLLM packs the weight into an opaque handle, which neither a sleep nor a reload would reach."""
    if layer.weight.ndim != 2:  # a convolution, whose kernel reads only the packed layout
        _dispatch_stock_gemm(layer, remove_weight)
        return
    is_quick = layer.weight.dtype == torch.float32 or _HAS_HALF_ARITHMETIC
    layer.cpu_linear = torch.nn.functional.linear if is_quick else torch.ops.npu_matrix.widened_linear


def _widened_linear(x: Any, weight: Any, bias: Any) -> Any:
    """The same sums, which are accumulated in float32 either way, but by the quick float32 kernel."""
    if len(x) <= _FEW_ROWS:
        return torch.nn.functional.linear(x, weight, bias)
    wide = x.float()
    bands = weight.split(max(1, _WIDENED_ELEMENTS // weight.shape[1]))
    products = [torch.nn.functional.linear(wide, band.float()) for band in bands]
    product = torch.cat(products, -1) if products[1:] else products[0]
    return (product if bias is None else product + bias).to(x.dtype)


# An operator, because the compiler cannot trace the function.
_NAME = "npu_matrix::widened_linear"
torch.library.define(_NAME, "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl(_NAME, "cpu", _widened_linear)
torch.library.register_fake(_NAME, lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))


def _opaque_experts(runner: Any) -> Any:
    """As on an accelerator. Tracing into the layer would fix the DP ranks' batch sizes in the graph."""
    return torch.ops.vllm.moe_forward if runner._shared_experts is None else torch.ops.vllm.moe_forward_shared


def _sparing_base_rows(shrink: Any) -> Any:
    """A row with no adapter has the slot -1, which the stock kernel takes for the last slot."""

    def shrink_adapted_rows(inputs: Any, weights: Any, output: Any, slots: Any, scale: float = 1.0) -> None:
        shrink(inputs, weights, output, slots, scale)
        output.masked_fill_(slots[:, None] < 0, 0)

    return shrink_adapted_rows


def _heeding_expert_map(apply: Any) -> Any:
    """Under EP the stock kernel indexes this rank's experts by global id, and reads past their end."""

    def apply_locally(experts: Any, *, topk_ids: Any, topk_weights: Any, expert_map: Any, **rest: Any) -> Any:
        if expert_map is not None:
            local_ids = expert_map[topk_ids.long()].to(topk_ids.dtype)
            is_elsewhere = local_ids < 0
            topk_ids, topk_weights = (
                local_ids.masked_fill(is_elsewhere, 0),
                topk_weights.masked_fill(is_elsewhere, 0),
            )
        return apply(experts, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **rest)

    return apply_locally
