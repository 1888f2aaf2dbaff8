"""Triton kernels where no Triton is installed. vllm-ascend then uses torch_npu for nearly all of them."""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from npu_emulator import missing_kernel, require_emulated
from npu_emulator.stream import launch


class _Kernel:
    """Takes a grid and then arguments, as a Triton kernel does."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return lambda *args, **kwargs: launch(self._run, grid, *args, **kwargs)


def replace_kernels() -> None:
    """Replace the plain functions that vLLM's placeholder for `triton.jit` left."""
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith(("vllm_ascend.", "vllm.v1.")):
            continue
        for name, value in list(vars(module).items()):
            if isinstance(value, FunctionType) and "program_id" in value.__code__.co_names:
                known = _KERNELS.get(value.__name__)
                setattr(module, name, _Kernel(known or missing_kernel(f"The Triton kernel {name}")))


def _slot_mapping(
    grid: tuple[int, ...],
    tokens: int,
    limit: int,
    query_starts: Any,
    positions: Any,
    block_table: Any,
    stride: int,
    block_size: int,
    slots: Any,
    **constants: int,
) -> None:
    require_emulated(constants["TOTAL_CP_WORLD_SIZE"] == 1, "Context parallelism")
    slots[tokens:limit] = constants["PAD_ID"]
    starts = query_starts[: grid[0]].tolist()  # one program for each request, and one that pads
    for blocks, start, end in zip(block_table, starts, starts[1:], strict=False):
        own = positions[start:end]
        slots[start:end] = blocks[own // block_size] * block_size + own % block_size


_KERNELS = {"_compute_slot_mapping_kernel": _slot_mapping}
