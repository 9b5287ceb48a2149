"""Keeping the memory that a step on a CPU frees for the next one, as torch's allocator does on a GPU.

glibc gives the top of its heap back to the system once a few tens of megabytes lie free there. The next micro-batch
then maps each page again, which takes several times as long as filling it. Whether that happens depends on where
some small block has landed, so the same plan is fast in one process and slow in the next.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # as in malloc.h
# glibc raises the second as large blocks are freed, up to this, and the first to twice as much. Setting one fixes both.
_LARGEST_ON_THE_HEAP = 32 * 2**20
_LARGEST_SETTING = 2**31 - 1
_USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_MAX_")

_kept = 2 * _LARGEST_ON_THE_HEAP


def keep_freed(nbytes: int) -> None:
    """From now on, this process keeps up to `nbytes` that it has freed, unless its user has tuned glibc."""
    global _kept
    is_tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(map(os.environ.get, _USERS_SETTINGS))
    if nbytes <= _kept or is_tuned or platform.libc_ver()[0] != "glibc":
        return
    _kept = nbytes
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_THE_HEAP)
    mallopt(_M_TRIM_THRESHOLD, min(nbytes, _LARGEST_SETTING))
