"""Stand in for torch_npu, so that the unchanged Python of vllm-ascend runs on a CPU. See docs/emulator.md."""

from typing import Any

import torch
from npu_emulator import NotEmulated, missing_kernel, native, npu

__version__ = "0+emulated"

native.register_device(npu)

# These register operators for the device, so they need its name.
from npu_emulator import collectives, libraries, stream  # noqa: E402, F401
from npu_emulator.kernels import attention, basic, experts, lora, quantization, registry  # noqa: E402, F401

globals().update(registry.PUBLIC)
libraries.install()
torch.version.cann = None
torch.Generator = stream.Generator

# Codes of data types that torch lacks. vllm-ascend only names them on this chip.
int4, hifloat8, float8_e8m0fnu, float4_e2m1fn_x2 = 285, 290, 293, 296


def __getattr__(name: str) -> Any:
    """Let any kernel be imported. One that is not emulated fails when it is called."""
    if name.startswith(("npu_", "_npu_")):
        return missing_kernel(f"torch_npu.{name}")
    raise NotEmulated.attribute(f"torch_npu.{name}")


def _autoload() -> None:
    """`import torch` calls this entry point. Importing the module has done the work."""
