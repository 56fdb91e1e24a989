"""Imported last by the warm server, to do once what would otherwise slow every call."""

import ctypes
import sys
from pathlib import Path

import oarlock.world  # noqa: F401
from oarlock.config import ParallelConfig
from oarlock.system.cpu import physical_cores

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25


def _gather_into_huge_pages() -> None:
    """Most of a fork's time goes to copying page tables, and these need far fewer. Takes Linux 6.1."""
    madvise = ctypes.CDLL(None).madvise
    for mapping in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, _, *name = mapping.split()
        if permissions == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                madvise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)


physical_cores()
ParallelConfig().resolved(2)
if sys.platform == "linux":
    _gather_into_huge_pages()
