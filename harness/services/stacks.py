"""Shows where each process of a frozen server waits."""

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil

# `npu_matrix_engine.plugin` has it print a process's stacks; any other process ignores it.
_STACK_SIGNAL = signal.SIGURG
_STACK_SECONDS = 0.2


def collect_stacks(processes: list[psutil.Process], log: Path) -> str:
    """Return each process's Python stacks, which it prints to the log even from inside a native call."""
    sections = []
    with log.open(errors="replace") as output:
        # Stopped ones come last, since they must be let go on, which changes what the others wait for.
        for process in sorted(processes, key=is_stopped):
            output.seek(0, os.SEEK_END)
            with contextlib.suppress(psutil.Error):
                process.send_signal(_STACK_SIGNAL)
                process.resume()
            time.sleep(_STACK_SECONDS)
            if "(most recent call first)" in (stacks := output.read()):
                sections.append(f"==== {title(process)}\n{stacks}")
    return "\n".join(sections)


def is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def title(process: psutil.Process) -> str:
    try:
        return f"{process.name()}, pid {process.pid}"
    except psutil.Error:
        return f"pid {process.pid}"
