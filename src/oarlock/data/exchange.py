"""Sends samples and reports to other processes of the job."""

import copyreg
import io
import pickle
from array import array
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from oarlock.monitor import activity

_NUMPY_DTYPES = {
    getattr(torch, name): name
    for name in (
        "bool",
        "uint8",
        "uint16",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    )
}


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = _REDUCERS
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError):
        return bytes(cloudpickle.dumps(value))  # It is slower, but takes a class defined in a function.
    return file.getvalue()


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """PyTorch's own way takes ten times as long, and sends all of the storage that a sample is a view of."""
    dtype = _NUMPY_DTYPES.get(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if dtype is None or tensor.requires_grad or not tensor.is_cpu:
        return tensor.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    values = tensor.numpy(force=True)
    return _rebuild_tensor, (values.shape, dtype, bytearray(values.tobytes()))


def _rebuild_tensor(shape: tuple[int, ...], dtype: str, data: bytearray) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data))


_REDUCERS: Any = ChainMap({torch.Tensor: _reduce_tensor}, copyreg.dispatch_table)


class Peers:
    """The members of a process group, which all make the same calls."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = group
        self._ranks = dist.get_process_group_ranks(group)
        self._others = [rank for rank in self._ranks if rank != dist.get_rank()]
        self._device = torch.device("cpu") if "cpu:" in dist.get_backend_config(group) else device

    def gather(self, value: Any) -> list[Any]:
        """Every member's value."""
        if not self._others:
            return [value]
        return [pickle.loads(message) for message in self.all_to_all([dumps(value)] * len(self._ranks))]

    def all_to_all(self, messages: Sequence[bytes]) -> list[memoryview]:
        """Sends one message to each member, and returns one from each."""
        sizes = [len(message) for message in messages]
        equal = [8] * len(sizes)
        coming = self._exchange(array("q", sizes).tobytes(), equal, equal).cast("q").tolist()
        data, stops = self._exchange(b"".join(messages), sizes, coming), np.cumsum(coming).tolist()
        return [data[stop - size : stop] for size, stop in zip(coming, stops, strict=True)]

    def _exchange(self, data: bytes, sizes: list[int], coming: list[int]) -> memoryview:
        sent = torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)).to(self._device)
        received = torch.empty(sum(coming), dtype=torch.uint8, device=self._device)
        with activity.waiting(self._group.group_name, self._ranks, "all_to_all(Batches)", self._others):
            dist.all_to_all_single(received, sent, coming, sizes, self._group)
            return received.numpy(force=True).data
