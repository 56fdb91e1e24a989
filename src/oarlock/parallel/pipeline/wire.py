"""Messages between pipeline stages: a header that can be pickled, and tensors of any shape.

Messages are matched by their order, since NCCL ignores tags.
"""

import pickle
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.parallel.axes import Axis

# The first frame has a fixed size. It holds the header's length and, as a rule, all of the header.
_FRAME = 2048
_LENGTH = 8
# How many messages may be under way. Each keeps its tensors alive.
_WINDOW = 2


class Wire:
    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._sending: deque[list[tuple[Any, Tensor]]] = deque()

    def send(self, stage: int, header: Any, tensors: Sequence[Tensor] = ()) -> None:
        """Returns at once. The tensors must not change before `flush`."""
        orders = [_memory_order(tensor) for tensor in tensors]
        dense = [
            tensor.detach().permute(order).contiguous() for tensor, order in zip(tensors, orders, strict=True)
        ]
        forms = [
            (tuple(tensor.shape), tensor.dtype, order) for tensor, order in zip(dense, orders, strict=True)
        ]
        text = pickle.dumps((header, forms))
        data = bytearray((len(text).to_bytes(_LENGTH) + text).ljust(_FRAME))
        frames = torch.frombuffer(data, dtype=torch.uint8).to(self._axis.host)
        parts = [
            frames[:_FRAME],
            frames[_FRAME:],
            *(_bytes(tensor.to(self._axis.device)) for tensor in dense),
        ]
        self.flush(keep=_WINDOW - 1)
        self._sending.append([(self._axis.group.send([part], stage, 0), part) for part in parts if len(part)])

    def receive(self, stage: int) -> tuple[Any, list[Tensor]]:
        data = self._read(stage, _FRAME)
        data += self._read(stage, max(0, _LENGTH + int.from_bytes(data[:_LENGTH]) - _FRAME))
        header, forms = pickle.loads(data[_LENGTH:])
        tensors = []
        for shape, dtype, order in forms:
            dense = torch.empty(shape, dtype=dtype, device=self._axis.device)
            self._fill(stage, _bytes(dense))
            tensors.append(
                dense
                if order == sorted(order)
                else dense.permute([order.index(axis) for axis in range(len(order))])
            )
        return header, tensors

    def flush(self, keep: int = 0) -> None:
        while len(self._sending) > keep:
            for work, _ in self._sending.popleft():
                work.wait()

    def _read(self, stage: int, size: int) -> bytes:
        if not size:
            return b""
        frame = torch.empty(size, dtype=torch.uint8, device=self._axis.host)
        self._fill(stage, frame)
        return frame.cpu().numpy().tobytes()

    def _fill(self, stage: int, tensor: Tensor) -> None:
        if len(tensor):
            self._axis.group.recv([tensor], stage, 0).wait()


def _memory_order(tensor: Tensor) -> list[int]:
    """A tensor arrives with the layout that it left with, such as channels last."""
    axes = list(range(tensor.ndim))
    if tensor.is_contiguous() or 0 in tensor.stride():
        return axes
    return sorted(axes, key=tensor.stride().__getitem__, reverse=True)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
