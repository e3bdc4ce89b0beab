"""The cores and the memory that this process may use."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By the controller's name, which is empty in version 2 of cgroups.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> int:
    """Returns the bytes that can still be taken. psutil alone would miss a container's or a scheduler's limit."""
    taken = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(limit - taken, 0) for limit in _memory_limits())])


def _memory_limits() -> list[int]:
    """Returns the limits of this process's control group and of those above it."""
    limits = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents) if controller in _LIMIT_FILES else ():
            with suppress(OSError, ValueError):  # A container hides the levels above it, and "max" is no limit.
                limits.append(int((_GROUPS / controller / level / _LIMIT_FILES[controller]).read_text()))
    return limits
