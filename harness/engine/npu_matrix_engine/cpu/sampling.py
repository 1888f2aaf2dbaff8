"""Mends three faults and a slow step in how vLLM samples on the CPU."""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.sample import rejection_sampler, sampler
from vllm.v1.sample.ops.logprobs import batched_count_greater_than
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

_ROWS_AT_ONCE = 2


def install(runner: Any) -> None:
    sampler.batched_count_greater_than = _count_by_rows
    rejection_sampler.expand_batch_to_tokens = _expand_batch_to_tokens
    rejection_sampler.apply_top_k_top_p = _filter_drafts
    _allow_rewinding(runner)


def _count_by_rows(logprobs: Any, values: Any) -> Any:
    """Uncompiled, the stock function makes a copy of all the logprobs in 64-bit integers."""
    bands = zip(logprobs.split(_ROWS_AT_ONCE), values.split(_ROWS_AT_ONCE))
    return torch.cat([batched_count_greater_than(*band) for band in bands])


def _filter_drafts(logits: Any, top_k: Any, top_p: Any) -> Any:
    """The stock top-k dies in a step that has no draft."""
    return apply_top_k_top_p(logits, top_k, top_p) if len(logits) else logits


def _expand_batch_to_tokens(
    values: Any, cu_num_tokens: Any, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Any:
    """Repeat each request's temperature, top-k or top-p for its drafts. The stock kernel writes to a copy."""
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)


class _Rewinder:
    """Stands in for a generator while vLLM sets its offset, and restores its state instead."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._state = generator.get_state()

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> None:
        self._generator.set_state(self._state)


def _allow_rewinding(runner: Any) -> None:
    """After a chunk that ends no prompt, vLLM takes back a seeded request's random numbers.

    It lowers the generator's offset, and dies, since only an accelerator's generator has one.
    """
    sample, keep_books = runner._sample, runner._bookkeeping_sync
    rewinders: dict[int, _Rewinder] = {}

    def sample_after_saving(*args: Any, **kwargs: Any) -> Any:
        rewinders.clear()
        for row, generator in runner.input_batch.generators.items():
            rewinders[row] = _Rewinder(generator)
        return sample(*args, **kwargs)

    def keep_books_with_rewinders(*args: Any, **kwargs: Any) -> Any:
        batch = runner.input_batch
        generators, batch.generators = batch.generators, rewinders
        try:
            return keep_books(*args, **kwargs)
        finally:
            batch.generators = generators

    runner._sample, runner._bookkeeping_sync = sample_after_saving, keep_books_with_rewinders
