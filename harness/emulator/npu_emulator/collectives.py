"""HCCL, played by Gloo over the same bytes."""

import functools
import inspect
import warnings
from typing import Any

import torch
import torch.distributed as dist

from npu_emulator.stream import launch

_COLLECTIVES = (
    *("allreduce_", "broadcast_", "reduce_", "gather_", "scatter_", "barrier"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_"),
)
_POINT_TO_POINT = ("send", "recv_")


class ProcessGroupHCCL:
    class Options:
        def __init__(self) -> None:
            self.hccl_config: dict[str, Any] = {}


def _create_group(group: Any, options: object) -> Any:
    return dist.ProcessGroupGloo(group.store, group.group_rank, group.group_size, group.timeout)


def _run_to_end(operator: Any, *args: Any, **kwargs: Any) -> Any:
    result = operator(*args, **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    return result


def _register(library: Any) -> None:
    dist.Backend.register_backend("hccl", _create_group, extended_api=True, devices=["npu", "cpu"])
    dist.is_hccl_available = lambda: True
    dist.ProcessGroupGloo.get_hccl_comm_name = lambda backend, rank, **options: f"group{id(backend)}"
    # Older torch overrides a kernel without being told to.
    override = (
        {"allow_override": True} if "allow_override" in inspect.signature(library.impl).parameters else {}
    )
    for name in (*_COLLECTIVES, *_POINT_TO_POINT):
        kernel = getattr(torch.ops.c10d, name)
        if name in _COLLECTIVES:  # the callers of the others wait, and Gloo allows only one wait
            kernel = functools.partial(_run_to_end, kernel)
        library.impl(name, functools.partial(launch, kernel), "PrivateUse1", **override)


_c10d = torch.library.Library("c10d", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about overriding
    _register(_c10d)
