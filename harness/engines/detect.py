"""Choose the platform and the engine of a run."""

import shutil
from dataclasses import replace
from pathlib import Path

from harness.engines.ascend.engine import AscendEngine
from harness.engines.ascend.installation import find_installation
from harness.engines.cpu.engine import CpuEngine
from harness.engines.emulated.engine import EmulatedEngine
from harness.engines.engine import Engine
from harness.errors import HarnessError
from harness.platforms.ascend import AscendPlatform, EmulatedPlatform, has_driver
from harness.platforms.cpu import CpuPlatform
from harness.platforms.platform import Diagnosis, Options, Platform

_ENGINES: dict[type[Platform], type[Engine]] = {
    AscendPlatform: AscendEngine,
    EmulatedPlatform: EmulatedEngine,
    CpuPlatform: CpuEngine,
}


def ascend_is_present(options: Options) -> bool:
    """Return whether this host has the driver or vllm-ascend, working or not."""
    return has_driver() or find_installation(options.engine_python) is not None


def open_platform(options: Options) -> Platform:
    """Return the platform. Any sign of Ascend chooses it, so a broken NPU host is never a CPU run."""
    if options.backend == CpuPlatform.name:
        if options.emulate:
            raise HarnessError("--emulate is for the Ascend backend. Leave out --backend cpu.")
        return CpuPlatform(options)
    if options.emulate:  # only on request, so that a broken NPU host never passes on the emulated device
        return EmulatedPlatform(options)
    if options.backend or options.release or options.soc or ascend_is_present(options):
        return AscendPlatform(options)
    return CpuPlatform(options)


def open_engine(options: Options, platform: Platform | None = None) -> Engine:
    """Return the engine that the options name. A run's second engine is given the first one's platform."""
    platform = platform or open_platform(options)
    return _ENGINES[type(platform)](options, platform)


def open_other_engine(options: Options, against: str, platform: Platform) -> Engine:
    """Return the build that --against names: an interpreter, or with --emulate what --release takes."""
    python = shutil.which(against)
    try:
        if platform.emulated:
            release = _checkout_behind(Path(python)) if python else against
            return open_engine(replace(options, release=release), platform)
        if not python:
            raise HarnessError(
                "not a program. Name the `python` of the environment that has the other build."
            )
        return open_engine(replace(options, engine_python=Path(python).absolute(), release=None), platform)
    except HarnessError as error:
        raise HarnessError(f"--against {against}: {error}") from None


def _checkout_behind(python: Path) -> str:
    if not (installation := find_installation(python)):
        raise HarnessError("it has no vllm-ascend. With --emulate, name a checkout or a release.")
    return str(installation.folders["vllm_ascend"].resolve())


def diagnose(options: Options) -> Diagnosis:
    """Return what this host's platform and engine have, and what would stop a run."""
    platform = open_platform(options)
    diagnosis = platform.examine()
    _ENGINES[type(platform)].examine(options, diagnosis)
    return diagnosis
