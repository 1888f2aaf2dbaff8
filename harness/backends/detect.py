"""Chooses the backend."""

from harness.backends.ascend.backend import AscendBackend, ascend_is_present
from harness.backends.base import Backend, Options
from harness.backends.cpu.backend import CpuBackend
from harness.backends.emulated.backend import EmulatedBackend
from harness.errors import HarnessError


def backend_name(options: Options) -> str:
    """Any sign of Ascend decides it, so that a broken NPU host is an error and never a CPU run."""
    if options.emulate and options.backend == "cpu":
        raise HarnessError("--emulate is for the Ascend backend. Leave out --backend cpu.")
    if options.emulate:
        return "ascend"
    if options.backend:
        return options.backend
    return "ascend" if options.release or options.soc or ascend_is_present(options) else "cpu"


def open_backend(options: Options) -> Backend:
    if backend_name(options) == "cpu":
        return CpuBackend(options)
    # Only on request, so that a broken NPU host never passes on the emulated device.
    return EmulatedBackend(options) if options.emulate else AscendBackend(options)
