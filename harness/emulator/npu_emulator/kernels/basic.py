"""Weight formats, norms, activations, rotary embeddings and sampling."""

from typing import Any

import torch
from torch import Tensor

from npu_emulator import npu, require_emulated
from npu_emulator.kernels.registry import PUBLIC, kernel, operator

ND = 2


def get_npu_format(tensor: Tensor) -> int:
    if not tensor.is_npu:
        raise RuntimeError("get_npu_format takes a tensor on the NPU.")
    return getattr(tensor.untyped_storage(), "npu_format", ND)


def npu_format_cast(tensor: Tensor, acl_format: int, **options: Any) -> Tensor:
    """Return a copy whose storage has the format as a tag. Its bytes keep their order."""
    if get_npu_format(tensor) == acl_format or not npu.config.allow_internal_format:
        return tensor
    return npu_format_cast_(tensor.detach().clone(memory_format=torch.contiguous_format), acl_format)


def npu_format_cast_(tensor: Tensor, acl_format: int) -> Tensor:
    if npu.config.allow_internal_format:
        tensor.untyped_storage().npu_format = int(acl_format)
    return tensor


def empty_with_format(size: Any, acl_format: int = ND, **options: Any) -> Tensor:
    return npu_format_cast_(torch.empty(size, **options), acl_format)


for _function in (get_npu_format, npu_format_cast, npu_format_cast_, empty_with_format):
    PUBLIC[_function.__name__] = _function


@operator("(Tensor x, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)")
def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    mean_square = x.float().square().mean(-1, keepdim=True)
    scale = torch.rsqrt(mean_square + epsilon)
    return (x * scale * gamma).to(x.dtype).contiguous(), scale


@operator("(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor, Tensor)")
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    total = x1 + x2
    normed, scale = npu_rms_norm(total, gamma, epsilon)
    return normed, scale, total


@operator(
    "(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, float epsilon=1e-6) -> (Tensor, Tensor, Tensor)",
    "_C_ascend",
)
def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    normed, scale, total = npu_add_rms_norm(x1, x2, gamma, epsilon)
    if beta is not None:
        normed = normed + beta
    return normed, scale, total


@operator("(Tensor x, int dim=-1) -> Tensor")
def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, up = x.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


def _rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)


@kernel
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate neighbouring pairs. The result has the pairs' first members before their second ones."""
    return _rotate_halves(torch.cat([x[..., 0::2], x[..., 1::2]], -1), cos, sin)


@kernel
def npu_apply_rotary_pos_emb(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return query.copy_(_rotate_halves(query, cos, sin)), key.copy_(_rotate_halves(key, cos, sin))


@operator(
    "(Tensor positions, Tensor query, Tensor key, int head_size, Tensor cos_sin_cache, bool is_neox_style)"
    " -> (Tensor, Tensor)",
    "_C_ascend",
)
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool
) -> tuple[Tensor, Tensor]:
    require_emulated(is_neox_style and cos_sin_cache.shape[-1] == head_size, "Partial or GPT-J style RoPE")
    cos, sin = cos_sin_cache[positions.flatten()][:, None].chunk(2, -1)

    def rotate(x: Tensor) -> Tensor:
        heads = x.reshape(positions.numel(), -1, head_size)
        return _rotate_halves(heads, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)).reshape(x.shape)

    return rotate(query), rotate(key)


@kernel
def _npu_rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool
) -> None:
    rotated = rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox_style)
    query.copy_(rotated[0])
    key.copy_(rotated[1])


@kernel
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: list[int],
    rotary_mode: str,
    cache_mode: str = "default",
) -> tuple[Tensor, Tensor]:
    require_emulated(not any(mrope_section), "npu_mrope with sections")
    return rotary_embedding(positions, query, key, head_size, cos_sin_cache, rotary_mode == "half")


@kernel
def npu_transpose_batchmatmul(x: Tensor, weight: Tensor, perm_y: Any, perm_x1: Any = (0, 1, 2)) -> Tensor:
    product = x.permute(perm_x1).float() @ weight.float()
    return product.to(x.dtype).permute(perm_y).contiguous()


@kernel
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, total: Tensor) -> None:
    total += x.float().T @ weight.float()


@kernel
def npu_prefetch(weight: Tensor, dependency: Tensor | None, max_size: int, offset: int = 0) -> None:
    """Do nothing: it only fills the chip's cache."""


@kernel
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    ranked, order = logits.sort(descending=True)
    if k is not None:
        ranked = ranked.masked_fill(torch.arange(ranked.shape[-1]) >= k[:, None], -torch.inf)
    if p is not None:
        probabilities = ranked.softmax(-1)
        mass_before = probabilities.cumsum(-1) - probabilities
        ranked = ranked.masked_fill(mass_before >= p[:, None], -torch.inf)
    return logits.scatter(-1, order, ranked)
