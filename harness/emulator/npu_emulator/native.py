"""Load device.cpp, which `setup-emulator` compiled, and expose its variables."""

import ctypes
import sys
from pathlib import Path
from types import ModuleType

import torch

_PATH = str(Path(sys.prefix, "device.so"))
torch.ops.load_library(_PATH)
_library = ctypes.CDLL(_PATH)

current_device = ctypes.c_int.in_dll(_library, "current_device")
bytes_used = ctypes.c_size_t.in_dll(_library, "bytes_used")
bytes_peak = ctypes.c_size_t.in_dll(_library, "bytes_peak")
pool_allocate = ctypes.c_void_p.in_dll(_library, "pool_allocate")

on_host = torch.ops.npu_emulator.on_host.default


def register_device(module: ModuleType) -> None:
    """Name the device "npu", and make ``module`` its `torch.npu`."""
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", module)
    torch.utils.generate_methods_for_privateuse1_backend()
