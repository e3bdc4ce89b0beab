"""Making glibc keep the memory that a step frees, for the next step."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_MMAP_THRESHOLD = 32 * 2**20  # that every release of glibc accepts


def keep_freed_memory() -> None:
    """Stops glibc from returning freed tensors and images to the kernel, unless the user has tuned its allocator.

    Faulting them in again takes a large share of a step on a CPU. The change holds for the whole process and cannot
    be undone, so only the command line makes it.
    """
    is_tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")
    )
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # Setting either stops glibc from raising the mmap threshold by itself, so the second must not be set alone.
    if libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD):
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
