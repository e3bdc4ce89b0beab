"""Tuning glibc's allocator, for a process that is ours."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HIGHEST_MMAP_THRESHOLD = 32 * 2**20


def keep_freed_memory() -> None:
    """By default glibc returns a step's tensors and images to the kernel, and the next step faults them in again.

    A user's own choice, through glibc's environment variables, stands.
    """
    chosen = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not chosen:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _HIGHEST_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
