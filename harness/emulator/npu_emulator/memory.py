"""Count device memory, and keep the pool behind sleep mode.

Sleeping memory is protected, so a kernel that touches it crashes the process.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from npu_emulator import native

# vllm-ascend's name for an allocation: device, size, address and a driver handle.
Handle = tuple[int, int, int, int]

_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_NO_ACCESS = 0

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_awake: dict[int, int] = {}  # the size at each address
_listeners: list[Callable[[Handle], None]] = []


def total() -> int:
    return int(os.environ.get("NPU_EMULATOR_MEMORY_MB", "256")) << 20


def memory_allocated(device: object = None) -> int:
    return native.bytes_used.value + sum(_awake.values())


def max_memory_allocated(device: object = None) -> int:
    return native.bytes_peak.value + sum(_awake.values())


def reset_peak_memory_stats(device: object = None) -> None:
    native.bytes_peak.value = native.bytes_used.value


def mem_get_info(device: object = None) -> tuple[int, int]:
    return total() - memory_allocated(), total()


def memory_stats(device: object = None) -> dict[str, int]:
    return {
        "allocated_bytes.all.current": memory_allocated(),
        "allocated_bytes.all.peak": max_memory_allocated(),
    }


class MemPool:
    """Gives each tensor pages of its own. Like the real pool, it frees nothing until it sleeps."""

    def __init__(self, allocator: object, **options: Any) -> None:
        self._segments: dict[int, int] = {}
        self.callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(self._allocate)

    def snapshot(self) -> list[dict[str, Any]]:
        segments = []
        for address, size in self._segments.items():
            in_use = ctypes.c_bool.from_address(address - 1).value
            block = {"address": address, "state": "active_allocated" if in_use else "inactive"}
            segments.append({"address": address, "allocated_size": size if in_use else 0, "blocks": [block]})
        return segments

    def _allocate(self, size: int) -> int:
        size += -size % mmap.PAGESIZE
        pages = mmap.mmap(-1, mmap.PAGESIZE + size, mmap.MAP_PRIVATE)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pages))  # tensors may outlive the pool, and Python
        pages[mmap.PAGESIZE - 1] = 1  # "in use", until device.cpp clears it
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
        self._segments[address] = size
        _awake[address] = size
        _listeners[-1]((native.current_device.value, size, address, 0))
        return address


@contextmanager
def use_mem_pool(pool: MemPool) -> Iterator[None]:
    outer = native.pool_allocate.value
    native.pool_allocate.value = ctypes.cast(pool.callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        native.pool_allocate.value = outer


def NPUPluggableAllocator(library: str, allocate: str, free: str) -> SimpleNamespace:
    return SimpleNamespace(_allocator=None)


# The rest is what vllm-ascend's own extension and ACL give its sleep allocator.


def init_module(on_allocation: Callable[[Handle], None], on_release: object) -> None:
    _listeners.append(on_allocation)


def python_unmap_and_release(device: int, size: int, address: int, handle: int) -> None:
    if _awake.pop(address, None) is None:
        raise RuntimeError("This memory is already asleep.")
    _libc.mprotect(address, size, _NO_ACCESS)


def python_create_and_map(device: int, size: int, address: int, handle: int) -> None:
    if address in _awake:
        raise RuntimeError("This memory is already awake.")
    _libc.mprotect(address, size, _READ_WRITE)
    ctypes.memset(address, int(os.environ.get("NPU_EMULATOR_FILL", "0")), size)
    _awake[address] = size


def memcpy(target: int, limit: int, source: int, size: int, direction: int) -> int:
    ctypes.memmove(target, source, size)
    return 0
