"""Messages between pipeline stages: a header that can be pickled, and tensors of any shape.

Messages are matched by their order, since NCCL ignores tags.
"""

import pickle
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from oarlock.parallel.axes import Axis

# The first frame has a fixed size. It holds the header's length and, as a rule, all of the header.
_FRAME = 2048
_LENGTH = 8
# How many messages may be under way. Each keeps its tensors alive.
_WINDOW = 2


class P2P:
    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._sending: deque[tuple[int, list[tuple[Any, Tensor]]]] = deque()

    def send(self, stage: int, header: Any, tensors: Sequence[Tensor] = ()) -> None:
        """Returns at once. The tensors must not change before `flush`."""
        layouts, payload = [], []
        for tensor in tensors:
            order = _memory_order(tensor)
            dense = tensor.detach() if order is None else tensor.detach().permute(order).contiguous()
            layouts.append((tuple(dense.shape), dense.dtype, order))
            if dense.numel():
                payload.append(self._as_sent(dense))
        parts = [*_frames(pickle.dumps((header, layouts)), self._axis.host), *payload]
        self.flush(keep=_WINDOW - 1)
        self._sending.append((stage, [(self._axis.group.send([part], stage, 0), part) for part in parts]))

    def receive(self, stage: int) -> tuple[Any, list[Tensor]]:
        with self._axis.waiting("recv", stage):
            return self._receive(stage)

    def flush(self, keep: int = 0) -> None:
        while len(self._sending) > keep:
            stage, parts = self._sending.popleft()
            with self._axis.waiting("send", stage):
                for work, _ in parts:
                    work.wait()

    def _receive(self, stage: int) -> tuple[Any, list[Tensor]]:
        data = self._read(stage, _FRAME)
        if (rest := _LENGTH + int.from_bytes(data[:_LENGTH]) - _FRAME) > 0:
            data += self._read(stage, rest)
        header, layouts = pickle.loads(data[_LENGTH:])
        tensors = []
        for shape, dtype, order in layouts:
            dense = torch.empty(shape, dtype=dtype, device=self._axis.device)
            if dense.numel():
                self._axis.group.recv([self._as_sent(dense)], stage, 0).wait()
            tensors.append(dense if order is None else dense.movedim(tuple(range(dense.ndim)), order))
        return header, tensors

    def _read(self, stage: int, size: int) -> bytearray:
        data = bytearray(size)
        frame = torch.frombuffer(data, dtype=torch.uint8)
        staged = frame if self._axis.host.type == "cpu" else frame.to(self._axis.host)
        self._axis.group.recv([staged], stage, 0).wait()
        if staged is not frame:
            frame.copy_(staged)
        return data

    def _as_sent(self, dense: Tensor) -> Tensor:
        """NCCL lacks some dtypes, so accelerators exchange bytes."""
        if self._axis.device.type == "cpu":
            return dense
        return dense.to(self._axis.device).as_strided((dense.numel(),), (1,)).view(torch.uint8)


@lru_cache(maxsize=32)
def _frames(text: bytes, device: torch.device) -> list[Tensor]:
    data = bytearray((len(text).to_bytes(_LENGTH) + text).ljust(_FRAME))
    frames = torch.frombuffer(data, dtype=torch.uint8).to(device)
    return [frames] if len(data) == _FRAME else [frames[:_FRAME], frames[_FRAME:]]


def _memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """A tensor arrives with the layout that it left with, such as channels last."""
    if tensor.is_contiguous():
        return None
    axes, strides = range(tensor.ndim), tensor.stride()
    return tuple(axes if 0 in strides else sorted(axes, key=strides.__getitem__, reverse=True))
