"""triton-ascend, played by Triton's own interpreter. The V2 model runner has no other kernels."""

import functools
import math
import os
import sys
from types import SimpleNamespace
from typing import Any

from npu_emulator import do_nothing, missing_kernel, npu
from npu_emulator.modules import provide
from npu_emulator.stream import launch


class _Driver:
    utils = SimpleNamespace(get_device_properties=lambda device: {"num_aicore": 2, "num_vectorcore": 2})

    @staticmethod
    def is_active() -> bool:
        return True

    def get_current_target(self) -> SimpleNamespace:
        return SimpleNamespace(backend="npu", arch=npu.get_device_name())


def install() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    triton.backends.backends["npu"] = SimpleNamespace(driver=_Driver, compiler=None)
    _add_ascend_extensions()
    _run_kernels_in_place()
    _accept_what_triton_ascend_accepts()
    npu.on_set_device.append(_use_torch_npu_for_rope)


def _add_ascend_extensions() -> None:
    import triton.language as tl

    def get_element(vector: Any, indices: tuple[Any]) -> Any:
        is_wanted = tl.arange(0, vector.shape[0]) == indices[0]
        return tl.sum(tl.where(is_wanted, vector, 0))

    provide(
        "triton.language.extra.cann.extension",
        get_element=get_element,
        insert_slice=missing_kernel("Triton's insert_slice"),
        extract_slice=missing_kernel("Triton's extract_slice"),
    )
    provide("triton.language.extra.cann.libdevice", isnan=lambda value: value != value)


def _run_kernels_in_place() -> None:
    """The interpreter copies its arguments to the host, which would break pointers that tensors hold."""
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    def run(executor: Any, *args: Any, **kwargs: Any) -> Any:
        return launch(functools.partial(interpret, executor), *args, **kwargs)

    GridExecutor.__call__ = run
    GridExecutor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = do_nothing


def _accept_what_triton_ascend_accepts() -> None:
    import triton.language as tl
    from triton.language.semantic import TritonSemantic
    from triton.runtime.interpreter import InterpreterBuilder

    plain_binary_op = InterpreterBuilder.binary_op

    def binary_op(builder: Any, left: Any, right: Any, operation: Any) -> Any:
        """Give a comparison the type of a truth value, and not that of its operands."""
        result = plain_binary_op(builder, left, right, operation)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    def arange(semantic: Any, start: int, end: int, **options: Any) -> Any:
        """Make a block of any size, not only of a power of two."""
        values = semantic.builder.create_make_range(None, start, end)
        return tl.tensor(values, tl.block_type(tl.int32, [end - start]))

    InterpreterBuilder.binary_op = binary_op
    TritonSemantic.arange = arange
    tl.core.validate_block_shape = math.prod
    TritonSemantic.binary_op_sanitize_overflow_impl = do_nothing  # it takes half of the time


def _use_torch_npu_for_rope() -> None:
    """The Triton kernel goes token by token, which takes the interpreter minutes for one prompt."""
    if module := sys.modules.get("vllm_ascend.ops.rotary_embedding"):
        vars(module)["HAS_TRITON"] = False
