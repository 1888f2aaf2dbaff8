"""Publish a function as a kernel of torch_npu."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from npu_emulator import NotEmulated
from npu_emulator.stream import Kernel, launch, map_values

F = TypeVar("F", bound=Kernel)

PUBLIC: dict[str, Any] = {}  # the members of torch_npu
ATB: dict[str, Any] = {}  # the members of torch_npu.atb

_launchers: list[Kernel] = []
_libraries = {name: torch.library.Library(name, "FRAGMENT") for name in ("npu", "_C_ascend")}


def kernel(function: F) -> F:
    """Publish one that no compiler looks into. Under GE, the function itself gives the shapes."""
    PUBLIC[function.__name__] = launcher(function)
    return function


def kernel_with_shapes(shapes: Kernel) -> Callable[[F], F]:
    """Publish one whose steps depend on its data. Under GE, ``shapes`` gives empty results in its place."""

    def publish(function: F) -> F:
        PUBLIC[function.__name__] = launcher(function, shapes)
        return function

    return publish


def atb_kernel(function: F) -> F:
    ATB[function.__name__] = launcher(function)
    return function


def extension_kernel(function: F) -> F:
    """Publish one of vllm-ascend's own that no compiler meets."""
    setattr(torch.ops._C_ascend, function.__name__, launcher(function))
    return function


def operator(schema: str, library: str = "npu") -> Callable[[F], F]:
    """Publish one that vLLM's compiler meets. It must be a torch operator, or the compiler would open it."""

    def publish(function: F) -> F:
        name = function.__name__
        _libraries[library].define(name + schema)
        _libraries[library].impl(name, function, "CPU")
        _libraries[library].impl(name, function, "Meta")
        if library == "npu":
            PUBLIC[name] = getattr(torch.ops.npu, name)
        return function

    return publish


def launcher(function: Kernel, shapes: Kernel | None = None) -> Kernel:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise NotEmulated(f"This call of {function.__name__} ({error})") from None
        if _is_traced((args, kwargs)):
            return (shapes or function)(*args, **kwargs)
        return launch(function, *args, **kwargs)

    _launchers.append(call)
    return call


def allow_kernels_in_graphs() -> None:
    """Have dynamo put each kernel into its graph as one call."""
    torch.compiler.allow_in_graph(_launchers)


def _is_traced(arguments: Any) -> bool:
    leaves: list[Any] = []
    map_values(leaves.append, arguments)
    return any(map(torch._subclasses.fake_tensor.is_fake, leaves))


# vllm-ascend marks these as having side effects when it starts. Only a debugging switch calls them.
_libraries["_C_ascend"].define("device_print(str text) -> ()")
_libraries["_C_ascend"].define("device_print_tensor(Tensor tensor) -> ()")
