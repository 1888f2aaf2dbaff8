"""W8A8: int8 weights, with activations quantized by a fixed scale or by one for each token."""

from typing import Any

import torch
from torch import Tensor

from npu_emulator import require_emulated
from npu_emulator.kernels.basic import npu_add_rms_norm
from npu_emulator.kernels.registry import operator


@operator("(Tensor x, *, Tensor? smooth_scales=None, ScalarType? dst_type=None) -> (Tensor, Tensor)")
def npu_dynamic_quant(
    x: Tensor, *, smooth_scales: Tensor | None = None, dst_type: Any = None
) -> tuple[Tensor, Tensor]:
    require_emulated(
        smooth_scales is None and dst_type in (None, torch.int8), "This mode of npu_dynamic_quant"
    )
    scale = x.float().abs().amax(-1).clamp(min=1e-12) / 127
    return torch.round(x / scale[..., None]).to(torch.int8), scale


@operator(
    "(Tensor x, Tensor scales, Tensor? zero_points, ScalarType dtype, int axis=1, bool div_mode=True)"
    " -> Tensor"
)
def npu_quantize(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: Any, axis: int = 1, div_mode: bool = True
) -> Tensor:
    scaled = x.float() / scales if div_mode else x.float() * scales
    if zero_points is not None:
        scaled = scaled + zero_points
    return scaled.round().clamp(-128, 127).to(torch.int8)


@operator(
    "(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, Tensor? zero_points1=None, Tensor? beta=None, *,"
    " float epsilon=1e-6) -> (Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    normed, _, total = npu_add_rms_norm(x1, x2, gamma, epsilon)
    if beta is not None:
        normed = normed + beta
    quantized = npu_quantize(normed, scales1, zero_points1, torch.qint8)
    return quantized, quantized.clone(), total


@operator(
    "(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? beta=None, float epsilon=1e-6, bool[2] output_mask=[])"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: Any = (),
) -> tuple[Tensor, ...]:
    normed, _, total = npu_add_rms_norm(x1, x2, gamma, epsilon)
    if beta is not None:
        normed = normed + beta
    quantized, scale = npu_dynamic_quant(normed)
    return quantized, quantized.clone(), total, scale, scale.clone()


@operator(
    "(Tensor x1, Tensor x2, Tensor scale, *, Tensor? pertoken_scale=None, Tensor? bias=None,"
    " ScalarType? output_dtype=None) -> Tensor"
)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Any = None,
) -> Tensor:
    require_emulated(scale.is_floating_point(), "npu_quant_matmul with the packed scales of float16 models")
    product = x1.float() @ x2.float()
    if bias is not None and not bias.is_floating_point():
        product = product + bias
    if output_dtype != torch.int32:
        product = product * scale
    if pertoken_scale is not None:
        product = product * pertoken_scale[..., None]
    if bias is not None and bias.is_floating_point():
        product = product + bias
    return product.to(output_dtype)
