"""The cores and memory that this process may use. In a container, they are less than the host has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")

# For cgroups 2 and 1: the limit, what is used, and the part of that which the kernel can take back.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
)


def usable_cores() -> int:
    """Return the count of cores, less what a CPU quota takes away."""
    cores = len(os.sched_getaffinity(0))
    for group in _groups("cpu"):
        words = _words(group / "cpu.max")
        words += _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # no quota reads "max" or "-1"
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def free_memory() -> int:
    """Return the bytes that can still be taken, on the host and within every memory limit."""
    free: int = psutil.virtual_memory().available
    for group in _groups("memory"):
        words = _words(group / "memory.stat")
        statistics = dict(zip(words[::2], words[1::2], strict=False))
        for limit_file, used_file, page_cache in _MEMORY_FILES:
            figures = _words(group / limit_file) + _words(group / used_file)
            if len(figures) == 2 and figures[0].isdecimal():
                reclaimable = sum(int(statistics.get(name, 0)) for name in page_cache)
                free = min(free, int(figures[0]) - int(figures[1]) + reclaimable)
    return free


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's group and of each one above it, whose limits also bind."""
    for line in _words(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for part in (group, *group.parents):
                yield _CGROUPS / controllers / part


def _words(file: Path) -> list[str]:
    try:
        return file.read_text(encoding="utf-8", errors="replace").split()
    except OSError:
        return []
