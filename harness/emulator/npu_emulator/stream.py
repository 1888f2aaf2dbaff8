"""Run each kernel on the host at once, and record it if a graph is being captured."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch

from npu_emulator import NotEmulated
from npu_emulator.native import on_host

Kernel = Callable[..., Any]

_CPU = torch.device("cpu")


@dataclass
class _State:
    capturing: list[Any] | None = None  # the steps of the graph under capture
    updating: list[Any] | None = None  # the new steps of a task group; they run at the next replay
    replaying: deque[Any] = field(default_factory=deque)  # what is left of a replay that waits for an event


state = _State()


def map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply the function to each leaf of nested lists, tuples and dicts."""
    if isinstance(value, list):
        return [map_values(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple([map_values(function, item) for item in value])
    if isinstance(value, dict):
        return {key: map_values(function, item) for key, item in value.items()}
    return function(value)


class KernelLaunch:
    """One call of a kernel on fixed addresses. Calling it again is what a graph's replay does."""

    def __init__(self, kernel: Kernel, args: Any, kwargs: Any) -> None:
        self._kernel = kernel
        self._inputs: dict[int, Any] = {}  # device tensors, by the id of their host view
        self._outputs: list[Any] = []  # host views; None where the kernel wrote into an input
        self._args = map_values(self._to_host, args)
        self._kwargs = map_values(self._to_host, kwargs)

    def run(self) -> Any:
        return map_values(self._to_device, self._kernel(*self._args, **self._kwargs))

    def __call__(self) -> None:
        results: list[Any] = []
        map_values(results.append, self._kernel(*self._args, **self._kwargs))
        for output, result in zip(self._outputs, filter(torch.is_tensor, results), strict=False):
            if output is not None:
                output.copy_(result)

    def _to_host(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return _CPU
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            return value
        # An empty tensor may be an `out=` argument, which the kernel will resize.
        view = on_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype, device=_CPU)
        self._inputs[id(view)] = value
        return view

    def _to_device(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        tensor = self._inputs.get(id(value))
        if tensor is None:
            tensor = torch.empty_like(value, device="npu")
        elif tensor.shape == value.shape:
            self._outputs.append(None)
            return tensor
        else:
            tensor.resize_(value.shape)
        self._outputs.append(on_host(tensor).copy_(value))
        return tensor


def launch(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Give the kernel CPU tensors over the same bytes, and return its results on the device."""
    call = KernelLaunch(kernel, args, kwargs)
    if state.updating is not None:
        state.updating.append(call)
        return None
    if state.replaying:
        raise RuntimeError(f"{kernel} was launched behind a graph that waits for an event. It would hang.")
    result = call.run()
    if state.capturing is not None:
        state.capturing.append(call)
    return result


def _forbid_in_capture(what: str) -> None:
    if state.capturing is not None:
        raise RuntimeError(f"{what} is not allowed while a graph is captured.")


class Generator(torch.Generator):
    """The CPU's generator, with the offset by which vLLM takes back a device generator's last draw."""

    _state_before_draw: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _generators[self._cdata] = self

    def note_draw(self) -> None:
        self._state_before_draw = self.get_state()

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> None:
        if self._state_before_draw is not None:  # a step of prompt chunks alone may draw nothing
            self.set_state(self._state_before_draw)


# By the address of the C++ object, since a kernel is handed another Python object for it.
_generators: WeakValueDictionary[int, Generator] = WeakValueDictionary()


def _run_on_cpu(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run any of torch's operators that device.cpp does not have."""
    if operator is torch.ops.aten._local_scalar_dense.default:
        _forbid_in_capture("Reading a tensor's value")
    if (generator := kwargs.get("generator")) and generator._cdata in _generators:
        _generators[generator._cdata].note_draw()
    # On the way to Python, the tensors that wrap a number became numbers again.
    values = list(args)
    for index, value in enumerate(args):
        if isinstance(value, int | float) and str(operator._schema.arguments[index].type) == "Tensor":
            dtype = torch.float64 if isinstance(value, float) else None
            values[index] = torch.tensor(value, dtype=dtype, device=_CPU)
    try:
        return launch(operator, *values, **kwargs)
    except NotImplementedError as error:
        raise NotEmulated(f"{operator} ({str(error)[:100]})") from None


def _copy_into(source: Any, target: Any) -> None:
    target.copy_(source)


def _copy(source: Any, target: Any, non_blocking: bool = False) -> Any:
    if source.is_cpu != target.is_cpu and not non_blocking:
        _forbid_in_capture("A blocking copy to or from the host")
    launch(_copy_into, source, target)
    return target


def _product(left: Any, right: Any) -> Any:
    """Multiply in float32. Many CPUs are much slower in half precision."""
    return (left.float() @ right.float()).to(left.dtype) if left.is_floating_point() else left @ right


_ATEN_KERNELS: dict[str, Kernel] = {
    "_copy_from": _copy,
    "_copy_from_and_resize": lambda source, target: _copy(source, target.resize_(source.shape)),
    "_has_compatible_shallow_copy_type": lambda one, other: True,
    "mm": functools.partial(launch, _product),
    "bmm": functools.partial(launch, _product),
    "mm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    "record_stream": lambda tensor, stream: None,
}

_everything = torch.library.Library("_", "IMPL")
_everything.fallback(_run_on_cpu, "PrivateUse1")
if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutogradPrivateUse1):  # as in torch 2.7
    _everything.fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")
_aten = torch.library.Library("aten", "IMPL")
for _name, _kernel in _ATEN_KERNELS.items():
    _aten.impl(_name, _kernel, "PrivateUse1")
