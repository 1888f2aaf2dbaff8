"""Attention, and the paged KV cache."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_emulator import do_nothing, require_emulated
from npu_emulator.kernels.basic import npu_interleave_rope, npu_rms_norm
from npu_emulator.kernels.registry import PUBLIC, atb_kernel, extension_kernel, kernel, kernel_with_shapes

_NO_MASK, _CAUSAL = 0, 3  # values of `sparse_mode`


def _store(cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    """Write one row for each slot. A negative slot is padding."""
    slots = slots.flatten().long()
    kept = slots >= 0
    block_size = cache.shape[1]
    values = rows.reshape(len(slots), *cache.shape[2:])[kept]
    cache[slots[kept] // block_size, slots[kept] % block_size] = values.to(cache.dtype)


def _load(cache: Tensor, blocks: Tensor, length: int, block_size: int) -> Tensor:
    """Return the first rows of one sequence."""
    needed = blocks[: (length + block_size - 1) // block_size].long()
    return cache[needed].reshape(-1, cache[0].numel() // block_size)[:length]


@kernel
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    _store(key_cache, key[: len(slot_indices)], slot_indices)
    _store(value_cache, value[: len(slot_indices)], slot_indices)


@kernel
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str = "Norm",
) -> None:
    require_emulated(cache_mode == "Norm", f"The KV cache layout {cache_mode}")
    _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping)


@kernel_with_shapes(do_nothing)
def npu_scatter_nd_update_(target: Tensor, indices: Tensor, updates: Tensor) -> None:
    kept = (indices >= 0).all(-1)
    target[tuple(indices[kept].long().T)] = updates[kept].reshape(-1, *target.shape[indices.shape[-1] :])


def _latent_cache_shapes(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, *caches: Tensor, **_: Any
) -> tuple[Tensor, ...]:
    latent, rope = kv.split([gamma.shape[0], cos.shape[-1]], -1)
    return *caches, rope.contiguous(), latent.contiguous()


@kernel_with_shapes(_latent_cache_shapes)
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    rope_cache: Tensor,
    latent_cache: Tensor,
    *,
    epsilon: float,
    cache_mode: str,
    c_kv_scale: None = None,
    is_output_kv: bool = False,
) -> tuple[Tensor, ...]:
    require_emulated(cache_mode == "PA" and c_kv_scale is None, "An NZ or quantized KV cache")
    latent, _ = npu_rms_norm(kv[..., : len(gamma)], gamma, epsilon)
    rope = npu_interleave_rope(kv[..., len(gamma) :], cos, sin)
    _store(rope_cache, rope, slots)
    _store(latent_cache, latent, slots)
    return rope_cache, latent_cache, rope, latent


@atb_kernel
def npu_paged_cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    *,
    seq_starts: Tensor,
    key: Tensor,
    value: Tensor,
) -> None:
    for cache, target in ((key_cache, key), (value_cache, value)):
        rows = []
        for blocks, start, length in zip(
            block_table, seq_starts.tolist(), context_lens.tolist(), strict=False
        ):
            rows.append(_load(cache, blocks, start + length, cache.shape[1])[start:])
        target.copy_(torch.cat(rows).view_as(target))


@kernel
def npu_gather_pa_kv_cache(*args: Any, seq_offset: Tensor, key: Tensor, value: Tensor) -> None:
    npu_paged_cache_load(*args, seq_starts=seq_offset, key=key, value=value)


@extension_kernel
def transpose_kv_cache_by_block(
    key_caches: Sequence[Tensor],
    value_caches: Sequence[Tensor],
    blocks: Tensor,
    block_size: int,
    heads: int,
    head_size: int,
    senders: int,
    layers: int,
) -> None:
    """Sort by token the blocks into which each TP rank of a prefiller has put its own heads in one piece."""
    for cache in (*key_caches[:layers], *value_caches[:layers]):
        by_sender = cache[blocks].view(len(blocks), senders, block_size, -1)
        cache[blocks] = by_sender.transpose(1, 2).reshape(len(blocks), *cache.shape[1:])


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    """Return one sequence's output, and the log of each softmax sum. Shapes are tokens, heads, size."""
    repeats = query.shape[1] // key.shape[1]
    scores = torch.einsum("qhd,khd->qhk", query.float(), key.float().repeat_interleave(repeats, 1)) * scale
    if is_causal:  # the last query stands beside the last key
        future = torch.ones(len(query), len(key), dtype=torch.bool).triu(len(key) - len(query) + 1)
        scores.masked_fill_(future[:, None], torch.finfo(torch.float32).min)
    output = torch.einsum("qhk,khd->qhd", scores.softmax(-1), value.float().repeat_interleave(repeats, 1))
    return output, scores.logsumexp(-1, keepdim=True)


def _attention_shapes(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query, memory_format=torch.contiguous_format), query.new_empty(0)


@kernel_with_shapes(_attention_shapes)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    num_heads: int,
    num_key_value_heads: int,
    scale: float,
    input_layout: str,
    actual_seq_lengths_kv: Sequence[int],
    actual_seq_lengths: Sequence[int] | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    block_table: Tensor | None = None,
    block_size: int = 0,
    sparse_mode: int = _NO_MASK,
    atten_mask: Tensor | None = None,
    pre_tokens: int | None = None,
    next_tokens: int | None = None,
    softmax_lse_flag: bool = False,
    antiquant_mode: int = 0,
    antiquant_scale: None = None,
    workspace: Tensor | None = None,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor] | None:
    require_emulated(sparse_mode in (_NO_MASK, _CAUSAL), f"Attention in sparse_mode {sparse_mode}")
    require_emulated(
        input_layout in ("TND", "BNSD", "BNSD_NBSD", "BSH"), f"Attention in layout {input_layout}"
    )
    tokens = len(query)
    if actual_seq_lengths is None:
        actual_seq_lengths = range(1, tokens + 1)
    ends = [int(end) for end in actual_seq_lengths]
    if ends[-1] != tokens:
        raise RuntimeError(f"The query has {tokens} tokens, but actual_seq_lengths ends at {ends[-1]}.")
    lengths = [int(length) for length in actual_seq_lengths_kv]

    def heads_of(tensor: Tensor, sequence: int) -> Tensor:
        if block_table is None:  # the lengths are then a running sum
            rows = tensor[lengths[sequence - 1] if sequence else 0 : lengths[sequence]].flatten(1)
        else:
            rows = _load(tensor, block_table[sequence], lengths[sequence], block_size)
        return rows.unflatten(1, (num_key_value_heads, -1))

    queries = query.reshape(tokens, num_heads, -1)
    if query_rope is not None:
        queries = torch.cat([queries, query_rope.reshape(tokens, num_heads, -1)], -1)
    outputs, sums = [], []
    for sequence, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        keys = heads_of(key, sequence)
        if key_rope is not None:
            keys = torch.cat([keys, heads_of(key_rope, sequence)], -1)
        result = _attend(queries[start:end], keys, heads_of(value, sequence), scale, sparse_mode == _CAUSAL)
        outputs.append(result[0])
        sums.append(result[1])

    output = _in_layout(torch.cat(outputs).to(query.dtype), input_layout)
    if out is None:
        return output.contiguous(), _in_layout(torch.cat(sums), input_layout)
    out[0][: len(output)].copy_(output)
    return None


def _in_layout(output: Tensor, layout: str) -> Tensor:
    if layout == "BNSD_NBSD":
        return output.transpose(0, 1)[:, :, None]
    if layout == "BNSD":
        return output[:, :, None]
    if layout == "BSH":
        return output.flatten(1)[:, None]
    return output


@kernel
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    num_query_heads: int,
    softmax_scale: float,
    actual_seq_qlen: Any,
    actual_seq_kvlen: Any,
    **options: Any,
) -> tuple[Tensor, Tensor] | None:
    lengths: dict[str, Any] = {
        "actual_seq_lengths": actual_seq_qlen,
        "actual_seq_lengths_kv": actual_seq_kvlen,
    }
    return npu_fused_infer_attention_score(
        query, key, value, num_heads=num_query_heads, scale=softmax_scale, **lengths, **options
    )


@kernel
def npu_attention_update(sums: list[Tensor], outputs: list[Tensor], update_type: int) -> tuple[Tensor, None]:
    """Merge the attention over several parts of the keys."""
    shares = torch.stack(sums).softmax(0)
    return (shares[..., None] * torch.stack(outputs)).sum(0), None


def _workspace(*args: Any, **kwargs: Any) -> Tensor:
    return torch.empty(1, device="npu")


PUBLIC["_npu_paged_attention_get_workspace"] = _workspace
for _name in ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"):
    PUBLIC[_name].out = PUBLIC[_name]
    PUBLIC[f"_{_name}_get_max_workspace"] = _workspace


# ATB's kernels, which older releases use. They take each sequence's length, not a running sum.


def _atb_attention(query: Tensor, key: Tensor, value: Tensor, query_lengths: Tensor, **options: Any) -> Any:
    ends = query_lengths.cumsum(0).tolist()
    options["num_key_value_heads"] = options.pop("num_kv_heads")
    options["scale"] = options.pop("scale_value")
    options.setdefault("sparse_mode", _CAUSAL)
    return npu_fused_infer_attention_score(
        query[: ends[-1]], key, value, input_layout="TND", actual_seq_lengths=ends, **options
    )


@kernel
def _npu_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, seq_len: Tensor, out: Tensor, **sizes: Any
) -> None:
    _atb_attention(query, key, value, seq_len, actual_seq_lengths_kv=seq_len.cumsum(0), out=[out], **sizes)


@kernel
def _npu_flash_attention_qlens(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    mask: Tensor | None,
    seq_len: Tensor,
    context_lens: Tensor,
    out: Tensor,
    **sizes: Any,
) -> None:
    pages = {
        "block_table": block_table,
        "block_size": key_cache.shape[1],
        "actual_seq_lengths_kv": context_lens,
    }
    _atb_attention(query, key_cache, value_cache, seq_len, out=[out], **pages, **sizes)


@kernel
def _npu_paged_attention(context_lens: Tensor, workspace: Tensor | None = None, **arguments: Any) -> None:
    one_each = torch.ones_like(context_lens)
    _npu_flash_attention_qlens(mask=None, seq_len=one_each, context_lens=context_lens, **arguments)


@atb_kernel
def npu_ring_mla(
    q_nope: Tensor,
    q_rope: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    value: Tensor,
    seqlen: Tensor,
    head_num: int,
    qk_scale: float,
    pre_out: Tensor | None,
    prev_lse: Tensor,
    output: Tensor,
    softmax_lse: Tensor,
    **options: Any,
) -> None:
    """Attend to one part of the keys, and merge that with the result so far."""
    query_lengths, key_lengths = seqlen.expand(2, -1)
    result, sums = _atb_attention(
        q_nope,
        k_nope,
        value,
        query_lengths,
        actual_seq_lengths_kv=key_lengths.cumsum(0),
        query_rope=q_rope,
        key_rope=k_rope,
        num_heads=head_num,
        num_kv_heads=head_num,
        scale_value=qk_scale,
        sparse_mode=_CAUSAL if pre_out is None else _NO_MASK,
    )
    sums = sums[..., 0]
    if pre_out is not None:
        result, _ = npu_attention_update([sums, prev_lse.T], [result.float(), pre_out.float()], 0)
        sums = sums.logaddexp(prev_lse.T)
    output.copy_(result)
    softmax_lse.copy_(sums.T)
