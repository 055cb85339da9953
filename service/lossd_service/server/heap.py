"""glibc's heap. Page faults on fresh arrays cost more than a loss's arithmetic, so freed memory is kept.

Other allocators have none of these calls, and are left as they are.
"""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_libc = ctypes.CDLL(None)


class _Mallinfo2(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("uordblks", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def keep_freed_memory() -> None:
    """Call it before any thread starts."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)
        _libc.mallopt(_M_ARENA_MAX, 1)  # a thread's own arena would map each large array afresh


def give_back() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def in_use() -> int:
    if not hasattr(_libc, "mallinfo2"):
        return 0
    _libc.mallinfo2.restype = _Mallinfo2
    return _libc.mallinfo2().uordblks
