"""Pickles CPU tensors so that views share their storage, and with fewer copies than PyTorch makes.

Plain pickle gives each view a copy of the whole storage, so a list of a large tensor's rows fills memory.
"""

import ctypes
import pickle
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def reduce_tensor(value: Any) -> Any:
    """A reduction for an ordinary tensor or its storage, and None for anything else."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    if type(value) is torch.UntypedStorage and value.device.type == "cpu" and value.nbytes():
        data = (ctypes.c_char * value.nbytes()).from_address(value.data_ptr())
        return _storage, (pickle.PickleBuffer(memoryview(data).toreadonly()),)
    if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and _is_plain(value):
        view = value.storage_offset(), tuple(value.shape), value.stride()
        return _tensor, (value.untyped_storage(), value.dtype, view, value.requires_grad)
    return None


def _is_plain(tensor: "torch.Tensor") -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    return not special and tensor.untyped_storage().nbytes() > 0


def _storage(data: bytes) -> "torch.UntypedStorage":
    import torch

    storage = torch.UntypedStorage(len(data), device="cpu")
    ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage


def _tensor(storage: "torch.UntypedStorage", dtype: "torch.dtype", view: Any, requires_grad: bool) -> Any:
    import torch

    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *view).requires_grad_(requires_grad)
