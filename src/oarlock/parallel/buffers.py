"""Buffers that training changes, such as batch statistics."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from oarlock.parallel.axes import Axes, Axis
from oarlock.parallel.slots import Slot, buffer_slots

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Snapshot:
    def __init__(self, slots: list[Slot]) -> None:
        self._before = [(slot, slot.value, slot.value.detach().clone()) for slot in slots]

    def changed(self) -> list[Slot]:
        # Batch normalisation updates its statistics without raising their version, so compare values.
        return [slot for slot, _, copy in self._before if not _same(slot.value, copy)]

    def restore(self) -> None:
        for slot, tensor, copy in self._before:
            slot.value = tensor
            if not _same(tensor, copy):
                tensor.detach().copy_(copy)


class Statistics:
    """Keeps every replica's changing buffers equal to the first's, and warns that they are not exact."""

    def __init__(self, module: nn.Module, axes: Axes, *, inexact: bool) -> None:
        saved = module.state_dict(keep_vars=True)
        self.slots = [slot for slot in buffer_slots(module) if any(name in saved for name in slot.names)]
        self._axes = axes
        self.inexact = inexact
        norms = {name: part for name, part in module.named_modules() if isinstance(part, _BATCH_NORMS)}
        self._changing = {slot for slot in self.slots if slot.name.rpartition(".")[0] in norms}
        self._unmentioned = norms
        self._warn_of_norms()

    @contextmanager
    def watched(self, *, closely: bool) -> Iterator[None]:
        """Surrounds a step. To look for further changing buffers takes a copy of all, so few steps do."""
        if not self.inexact:
            yield
            return
        self._warn_of_norms()
        unknown = [slot for slot in self.slots if slot not in self._changing] if closely else []
        snapshot = Snapshot(unknown)
        yield
        changed = set(snapshot.changed())
        anywhere = self._axes.world.any([slot in changed for slot in unknown])
        if found := [slot for slot, flag in zip(unknown, anywhere, strict=True) if flag]:
            self._changing.update(found)
            self._warn(f"the buffer {found[0].name!r} changes in training, as batch statistics do")
        share([slot for slot in self.slots if slot in self._changing], self._axes.data, 0)

    def _warn_of_norms(self) -> None:
        for name, norm in self._unmentioned.items():
            if norm.training or not norm.track_running_stats:
                self._unmentioned = {}
                self._warn(f"{name!r} ({type(norm).__name__}) uses batch statistics")
                return

    def _warn(self, finding: str) -> None:
        if self.inexact:
            warnings.warn(
                f"{finding}. They are taken from each microbatch of each replica (again when recomputed), "
                "not from the global batch, so training will differ from one process; GroupNorm and "
                "LayerNorm do not have this problem",
                stacklevel=2,
            )


def share(slots: list[Slot], axis: Axis, source: int) -> None:
    """Gives all members of an axis the values of one, in a call for each dtype."""
    if axis.size == 1:
        return
    for dtype in dict.fromkeys(slot.value.dtype for slot in slots):
        tensors = [slot.value.detach() for slot in slots if slot.value.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        axis.broadcast(flat, source)
        for tensor, piece in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(piece.view(tensor.shape))


def _same(tensor: Tensor | None, copy: Tensor) -> bool:
    if tensor is None or (tensor.shape, tensor.dtype) != (copy.shape, copy.dtype):
        return False
    return tensor.layout != torch.strided or torch.allclose(tensor, copy, 0, 0, equal_nan=True)
