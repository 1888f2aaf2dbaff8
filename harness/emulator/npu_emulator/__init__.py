"""An Ascend A2 device, emulated on the CPU. It runs in the engine's interpreter, apart from the harness."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn


class NotEmulated(NotImplementedError):
    """The emulator lacks something. The harness knows these words, and reports an error, not a failure."""

    def __init__(self, what: str) -> None:
        super().__init__(what if what.endswith(" is not emulated") else f"{what} is not emulated")

    @staticmethod
    def attribute(name: str) -> AttributeError:
        """Return the same error in the type that `hasattr` expects."""
        return AttributeError(str(NotEmulated(name)))


def require_emulated(condition: object, what: str) -> None:
    if not condition:
        raise NotEmulated(what)


@functools.cache
def missing_kernel(name: str) -> Callable[..., NoReturn]:
    def kernel(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotEmulated(name)

    # Dynamo would fail to trace the `raise`, and its error would not name the kernel.
    if allow_in_graph := getattr(sys.modules.get("torch._dynamo"), "allow_in_graph", None):
        allow_in_graph(kernel)
    return kernel


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stand in for a call that only orders work: here each kernel has finished when it returns."""
