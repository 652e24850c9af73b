"""Letting the C allocator reuse the memory of large temporaries.

By default glibc returns a freed array's pages to the kernel, and the next array of that size
faults them in again, which costs several times as much as filling it.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
#: Larger arrays get mappings of their own, which NumPy backs with huge pages. An older glibc
#: refuses the first limit.
_LARGEST_REUSED = (256 << 20, 32 << 20)
_MOST_KEPT_FREE = (2 << 30) - 1


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, unless the user has tuned it. Does nothing without glibc."""
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        for limit in _LARGEST_REUSED:
            if mallopt(_M_MMAP_THRESHOLD, limit):
                break
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_FREE)
