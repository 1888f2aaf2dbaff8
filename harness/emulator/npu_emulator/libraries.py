"""The other compiled libraries of vllm-ascend: ACL, ATB, torchair, Mooncake and its own extension."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from npu_emulator import NotEmulated, collectives, do_nothing, graphs, memory, missing_kernel, no_triton, npu
from npu_emulator.kernels import registry
from npu_emulator.modules import provide
from npu_emulator.transfer import TransferEngine


def install() -> None:
    # Releases made for an older torch cannot fill the compilation caches of this one.
    os.environ.setdefault("VLLM_USE_MEGA_AOT_ARTIFACT", "0")
    os.environ.setdefault("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")
    _install_torch_npu_parts()
    _install_extension()
    _install_torchair()
    provide("mooncake.engine", TransferEngine=TransferEngine)
    _name_missing_operators()
    npu.on_set_device.append(registry.allow_kernels_in_graphs)  # not now: dynamo is slow to import
    if importlib.util.find_spec("triton"):
        importlib.import_module("npu_emulator.triton_interpreter").install()
    else:
        npu.on_set_device.append(no_triton.replace_kernels)


def _install_torch_npu_parts() -> None:
    provide("torch_npu._C", _NPUTaskGroupHandle=graphs.TaskGroup, _weak_ref_tensor=torch.Tensor.detach)
    provide("torch_npu._C._distributed_c10d", ProcessGroupHCCL=collectives.ProcessGroupHCCL)
    provide("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=do_nothing)
    provide("torch_npu.profiler", dynamic_profile=None)
    provide("torch_npu.atb", **registry.ATB, __getattr__=_kernels_of("torch_npu.atb"))
    provide("torch_npu._inductor")
    provide("fla_npu.ops.ascendc", __getattr__=_kernels_of("fla_npu"))
    provide("acl.rt", memcpy=memory.memcpy)
    sys.modules["torch_npu.npu"] = npu
    provide("torch_npu.npu.streams", Event=npu.Event, Stream=npu.Stream)
    # torch answers these through C++ interfaces that device.cpp does not have.
    for name in ("memory_stats", "memory_allocated", "memory_reserved", "max_memory_allocated"):
        setattr(torch.accelerator, name, getattr(npu, name))
    torch.accelerator.reset_peak_memory_stats = memory.reset_peak_memory_stats
    torch.accelerator.get_memory_info = memory.mem_get_info
    torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = do_nothing
    torch.accelerator.set_stream = do_nothing


def _install_extension() -> None:
    """Provide what building vllm-ascend for an A2 chip would add to its tree."""
    built = {"__device_type__": "A2", "__soc_version__": "ASCEND910B1", "__sleep_mode_enabled__": True}
    provide("vllm_ascend._build_info", **built)
    provide(
        "vllm_ascend.vllm_ascend_C",
        init_module=memory.init_module,
        python_create_and_map=memory.python_create_and_map,
        python_unmap_and_release=memory.python_unmap_and_release,
    )
    provide("vllm_ascend.meta_registration")  # shapes for kernels that may not exist here
    extension = torch.ops._C_ascend
    extension.weak_ref_tensor = torch.Tensor.detach
    extension.register_pinned_host_mmap = extension.unregister_pinned_host_mmap = do_nothing


class _CompilerConfig:
    """Takes any setting, at any depth."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _CompilerConfig())


def _get_npu_backend(compiler_config: object = None) -> Callable[..., Any]:
    """Return a compiler that runs the graph as it was traced, with no fusion."""
    return lambda graph, example_inputs: graph


def _install_torchair() -> None:
    provide(
        "torchair",
        CompilerConfig=_CompilerConfig,
        get_npu_backend=_get_npu_backend,
        register_replacement=do_nothing,
        patch_for_hcom=do_nothing,
    )
    provide("torchair.inference", cache_compile=missing_kernel("torchair.inference.cache_compile"))
    provide(
        "torchair.scope",
        npu_stream_switch=lambda tag, priority=0: contextlib.nullcontext(),
        super_kernel=lambda scope, options="": contextlib.nullcontext(),
        npu_wait_tensor=lambda tensor, dependency: tensor,
    )


def _kernels_of(module: str) -> Callable[[str], Any]:
    """Return a module's `__getattr__` that lets any kernel be imported, and none be called."""

    def get(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return missing_kernel(f"{module}.{name}")

    return get


def _name_missing_operators() -> None:
    """Make an unknown operator under `torch.ops.npu` and the like say that it is not emulated."""
    namespace_type = type(torch.ops.npu)

    class Namespace(namespace_type):  # type: ignore[misc, valid-type]
        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError:
                raise NotEmulated.attribute(f"torch.ops.{self.name}.{name}") from None

    for name in ("npu", "_C_ascend", "atb", "custom"):
        getattr(torch.ops, name).__class__ = Namespace
