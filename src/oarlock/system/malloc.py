"""glibc's allocator. Under another C library each of these does nothing."""

import ctypes
import os

from oarlock.system import libc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HBLKHD, _UORDBLKS = 4, 7  # of `struct mallinfo2`: the bytes in use in mappings, and in the heap


class _Mallinfo2(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated_bytes() -> int | None:
    if not (mallinfo := libc.find("mallinfo2")):
        return None
    mallinfo.restype = _Mallinfo2
    counts = mallinfo().counts
    return int(counts[_HBLKHD] + counts[_UORDBLKS]) or None  # Nothing shows under a preloaded malloc.


def trim() -> bool:
    """Hands free memory back to the system, and returns whether it could."""
    if malloc_trim := libc.find("malloc_trim"):
        malloc_trim(ctypes.c_size_t(0))
    return malloc_trim is not None


def keep_freed_memory() -> None:
    """Has glibc keep what a step frees for the next, unless the user has tuned it.

    By default it hands the top of the heap back at once, and each step faults its activations in again.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not is_tuned and (mallopt := libc.find("mallopt")):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes, and where it would drift by itself
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
