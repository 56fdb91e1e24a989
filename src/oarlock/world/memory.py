"""How much memory a rank holds, and handing the unused part back."""

import gc
import threading
from dataclasses import dataclass

import psutil
import torch

from oarlock.system import malloc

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


def measure(device: torch.device, synchronize: bool) -> Memory | None:
    try:
        if device.type == "cpu":
            resident = psutil.Process().memory_info().rss
            # Pages that were allocated but never touched are not resident.
            return Memory(resident, min(malloc.allocated_bytes() or resident, resident))
        if synchronize:
            torch.accelerator.synchronize(device)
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
            return malloc.trim()
        torch.accelerator.synchronize(device)
        torch.get_device_module(device).empty_cache()
        return True
