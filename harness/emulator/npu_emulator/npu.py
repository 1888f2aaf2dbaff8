"""`torch.npu`: devices and streams."""

import contextlib
import importlib
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from npu_emulator import NotEmulated, do_nothing, memory, native

_NAME = "Ascend910B3"
_SOC_VERSION = 223  # of that chip, as vllm-ascend's check_ascend_device_type reads it

config = SimpleNamespace(allow_internal_format=False)

# Called when a worker takes its device, and so after vllm-ascend's modules are imported.
on_set_device: list[Callable[[], None]] = []

synchronize = empty_cache = set_stream = set_compile_mode = init = do_nothing
manual_seed = manual_seed_all = do_nothing  # random numbers come from the CPU's generator
memory_reserved = memory.memory_allocated


def __getattr__(name: str) -> Any:
    # The module of graphs can be imported only once the device has its name.
    if name in ("NPUGraph", "ExternalEvent", "graph", "is_current_stream_capturing") or "graph_task" in name:
        return getattr(importlib.import_module("npu_emulator.graphs"), name)
    if not name.startswith("_") and hasattr(memory, name):
        return getattr(memory, name)
    raise NotEmulated.attribute(f"torch.npu.{name}")


class Event:
    __init__ = record = wait = synchronize = do_nothing

    def query(self) -> bool:
        return True


class Stream(torch.Stream):
    __init__ = wait_stream = wait_event = synchronize = __enter__ = __exit__ = do_nothing
    npu_stream = cuda_stream = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        kind = int(torch._C._autograd.DeviceType.PrivateUse1)
        return super().__new__(cls, stream_id=0, device_index=0, device_type=kind)

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


_STREAM: Stream = Stream()


def current_stream(device: object = None) -> Stream:
    return _STREAM


def stream(chosen: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


default_stream = current_stream
device = stream


def device_count() -> int:
    """Count the visible devices. Like CANN, see none if their list is not in ascending order."""
    written = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    visible = [int(card) for card in written.split(",") if card]
    return len(visible) if visible == sorted(set(visible)) else 0


def set_device(chosen: Any) -> None:
    index = chosen if isinstance(chosen, int) else torch.device(chosen).index or 0
    if index >= device_count():
        raise RuntimeError(f"Invalid device ID {index}: {device_count()} devices are visible.")
    native.current_device.value = index
    while on_set_device:
        on_set_device.pop()()


def current_device() -> int:
    return native.current_device.value


def is_available() -> bool:
    return device_count() > 0


is_initialized = is_available


def _is_in_bad_fork() -> bool:
    return False


def get_soc_version() -> int:
    return _SOC_VERSION


def get_device_name(device: object = None) -> str:
    return _NAME


def get_device_properties(device: object = None) -> SimpleNamespace:
    cores = {"cube_core_num": 20, "vector_core_num": 40, "multi_processor_count": 40}
    return SimpleNamespace(name=_NAME, uuid=str(device), total_memory=memory.total(), **cores)


def get_amp_supported_dtype() -> list[Any]:
    return [torch.float16, torch.bfloat16]


def get_rng_state(device: object = None) -> Any:
    return torch.get_rng_state()


def set_rng_state(state: Any, device: object = None) -> None:
    torch.set_rng_state(state)


def graph_pool_handle() -> tuple[int, int]:
    return 0, 1
