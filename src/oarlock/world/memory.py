"""How much memory a rank holds, and handing the unused part back."""

import ctypes
import gc
import os
import sys
import threading
from dataclasses import dataclass

import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_releasing = threading.Lock()


@dataclass(frozen=True)
class Memory:
    reserved_bytes: int
    """Held by the allocator; on the CPU, resident."""
    in_use_bytes: int
    """The part of that which is allocated."""

    @property
    def reserved_mb(self) -> float:
        return self.reserved_bytes / 2**20

    @property
    def in_use_mb(self) -> float:
        return self.in_use_bytes / 2**20


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def measure(device: torch.device, synchronize: bool) -> Memory | None:
    try:
        if device.type == "cpu":
            return _cpu_memory()
        if synchronize:
            _synchronize(device)
        if device.type == "mps":
            return Memory(torch.mps.driver_allocated_memory(), torch.mps.current_allocated_memory())
        module = torch.get_device_module(device)
        return Memory(module.memory_reserved(device), module.memory_allocated(device))
    except Exception:  # A figure for a log line is never worth ending a job for.
        return None


def release(device: torch.device, allow_cuda: bool) -> bool:
    if device.type == "cuda" and not allow_cuda:
        return False
    with _releasing:
        gc.collect()
        if device.type == "cpu":
            trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
            if trim is not None:
                trim(ctypes.c_size_t(0))
            return trim is not None
        _synchronize(device)
        torch.get_device_module(device).empty_cache()
        return True


def keep_freed_memory() -> None:
    """Has glibc keep what a step frees for the next, unless the user has tuned it.

    By default it hands the top of the heap back at once, and each step faults its activations in again.
    """
    if sys.platform == "linux" and not any(
        name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ
    ):
        mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes, and where it would drift by itself
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _synchronize(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    else:
        torch.get_device_module(device).synchronize(device)


def _cpu_memory() -> Memory:
    resident = psutil.Process().memory_info().rss
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        return Memory(resident, resident)
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    # Pages that were allocated but never touched are not resident. Nothing shows under another malloc.
    return Memory(resident, min(info.uordblks + info.hblkhd, resident) or resident)
