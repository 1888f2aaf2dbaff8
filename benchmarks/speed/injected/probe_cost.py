"""Prints what the probe adds to each replay of a graph: its only work while a server on Ascend decodes.

It runs in the emulated engine's interpreter.
"""

import timeit
from types import SimpleNamespace

import torch
import torch_npu  # noqa: F401
from vllm import forward_context
from vllm.config import CUDAGraphMode

_CALLS = 200_000


def _microseconds() -> float:
    replay = torch.npu.NPUGraph.replay
    return min(timeit.repeat(lambda: replay(None), number=_CALLS, repeat=9)) / _CALLS * 1e6


forward_context._forward_context = SimpleNamespace(cudagraph_runtime_mode=CUDAGraphMode.PIECEWISE)
torch.npu.NPUGraph.replay = lambda graph: None
without = _microseconds()

import npu_matrix_engine.ascend  # noqa: E402, F401  # wraps `replay`

print(f"The probe adds {_microseconds() - without:.2f} microseconds to each replay of a graph.")
