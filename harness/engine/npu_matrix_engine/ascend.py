"""What a worker on an NPU says about itself. `harness.engines.ascend.verify` judges it."""

from __future__ import annotations

import bisect
import functools
import sys
from collections import Counter
from typing import Any

_replays: Counter[str] = Counter()


def report(worker: Any) -> dict[str, Any]:
    """Touches no device memory, so it is safe while the worker sleeps."""
    return {
        # The worker's own copy: a downgrade for the sake of the attention backend is made here alone.
        "graph_mode": worker.vllm_config.compilation_config.cudagraph_mode.name,
        "replays": dict(_replays),
        "ge_graphs": _ge_graphs(worker.model_runner),
        "nz_mode": _nz_mode(),
        "linear_layers": _linear_layers(worker.get_model()),
    }


def memory(parameters: dict[int, int]) -> dict[str, int]:
    """Return the bytes in use on the device, and those of the parameters that a sleep copied to the host.

    ``parameters`` gives the size at each address. Other copies do not count: some releases keep all
    that is not a parameter, even at level 2.
    """
    import torch
    from vllm_ascend.device_allocator.camem import CaMemAllocator

    allocations = CaMemAllocator.get_instance().pointer_to_data
    starts = sorted(allocations)
    offloaded = 0
    for address, size in parameters.items():
        index = bisect.bisect_right(starts, address) - 1
        backup = allocations[starts[index]].cpu_backup_tensor if index >= 0 else None
        if backup is not None and address < starts[index] + backup.numel():
            offloaded += size
    free, total = torch.npu.mem_get_info()
    return {"used": total - free, "offloaded": offloaded}


def _ge_graphs(runner: Any) -> int:
    """One compiled model serves every batch size, unless compiled graphs are cached on disk."""
    if getattr(runner, "torchair_compiled_model", None) is not None:
        return 1
    return len(getattr(runner, "torchair_compiled_models", ()))


def _nz_mode() -> int:
    from vllm_ascend import envs
    from vllm_ascend.ascend_config import get_ascend_config

    config = get_ascend_config()
    return int(config.weight_nz_mode if hasattr(config, "weight_nz_mode") else envs.VLLM_ASCEND_ENABLE_NZ)


def _linear_layers(model: Any) -> list[dict[str, Any]]:
    """The first layer of each dtype and format, and how many there are like it.

    Row-parallel layers (o_proj, down_proj) follow the NZ switch on every release. Experts and MLA's
    input projections do not: some are always converted, and some are freed after fusing.
    """
    import torch_npu
    from vllm.model_executor.layers.linear import RowParallelLinear

    kinds: dict[tuple[str, int], dict[str, Any]] = {}
    for name, layer in model.named_modules():
        weight = getattr(layer, "weight", None) if isinstance(layer, RowParallelLinear) else None
        if weight is not None and weight.numel():
            dtype, layout = str(weight.dtype).removeprefix("torch."), int(torch_npu.get_npu_format(weight))
            first = {"name": name, "dtype": dtype, "format": layout, "count": 0}
            kinds.setdefault((dtype, layout), first)["count"] += 1
    return list(kinds.values())


def _count_replays() -> None:
    """The log tells of one replay on one rank, and not of its kind. Every model runner ends up here."""
    import torch
    from vllm.forward_context import get_forward_context

    replay = torch.npu.NPUGraph.replay

    @functools.wraps(replay)
    def counted(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            kind = get_forward_context().cudagraph_runtime_mode.name
        except AssertionError:  # only the V2 runner's full graphs are replayed outside a forward context
            kind = "FULL"
        _replays[kind] += 1
        return replay(graph, *args, **kwargs)

    torch.npu.NPUGraph.replay = counted


# vLLM imports the worker's class, then its extension and so this module, and only then captures graphs.
if "torch_npu" in sys.modules:
    _count_replays()
