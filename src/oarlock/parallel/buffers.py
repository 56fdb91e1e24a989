"""Buffers that training changes, such as batch statistics."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from oarlock._torch_compat.modules import version
from oarlock.parallel.axes import Axis
from oarlock.parallel.batch_norm import BATCH_NORMS
from oarlock.parallel.slots import Slot, buffer_slots

_FIX = "so training will differ from one process"


class Snapshot:
    """Tells which buffers have changed. Only `by_value` sees a write through `.data`, and it takes copies."""

    def __init__(self, slots: list[Slot], *, by_value: bool) -> None:
        self._before = [
            (slot, value, version(value), value.detach().clone() if by_value else None)
            for slot in slots
            if (value := slot.value) is not None
        ]

    def changed(self) -> list[Slot]:
        """Those that were replaced by one of another shape, as a cache is, included."""
        found = [
            slot
            for slot, value, number, copy in self._before
            if (
                slot.value is not value or version(value) != number
                if copy is None
                else not _same(slot.value, copy)
            )
        ]
        # Batch normalisation raises only its counter's version, so a module's buffers go together.
        tables = {id(slot.places[0][0]) for slot in found if slot.name.endswith("num_batches_tracked")}
        return (
            [slot for slot, *_ in self._before if slot in found or id(slot.places[0][0]) in tables]
            if found
            else []
        )


@contextmanager
def protected(slots: list[Slot]) -> Iterator[None]:
    """Undoes writes in place. A buffer that is replaced, as a cache is when it grows, stays replaced."""
    held = [(slot, slot.value, slot.value.clone()) for slot in slots if slot.value is not None]
    for slot, _, copy in held:
        slot.value = copy
    try:
        yield
    finally:
        for slot, original, copy in held:
            if slot.value is copy or getattr(slot.value, "shape", None) == original.shape:
                slot.value = original


def restored_afterwards(module: nn.Module) -> AbstractContextManager[None]:
    return protected(buffer_slots(module))


def saved_buffers(module: nn.Module, slots: list[Slot]) -> list[Slot]:
    saved = module.state_dict(keep_vars=True)
    return [slot for slot in slots if any(name in saved for name in slot.names)]


class Buffers:
    """Keeps every replica's changing buffers equal to the first's, and warns where they are not exact."""

    def __init__(self, module: nn.Module, axis: Axis, microbatches: int, synced: list[nn.Module]) -> None:
        self.slots = buffer_slots(module)
        self.saved = saved_buffers(module, self.slots)
        self._axis = axis
        self._microbatches = microbatches
        # With several microbatches, statistics over all replicas are still not those of the batch.
        self._norms = {
            name: part
            for name, part in module.named_modules()
            if isinstance(part, BATCH_NORMS) and (microbatches > 1 or (axis.size > 1 and part not in synced))
        }
        self.following = {slot for slot in self.saved if slot.name.rpartition(".")[0] in self._norms}
        """Those that are known to differ between replicas after a step."""
        self._unmentioned = [slot for slot in self.slots if slot not in self.following]
        self._warn_of_norms()

    @contextmanager
    def watched(self, *, by_value: bool) -> Iterator[None]:
        """Surrounds the passes of a step's microbatches."""
        self._warn_of_norms()
        slots = self._unmentioned if self._microbatches > 1 else []
        snapshot, shapes = (
            Snapshot(slots, by_value=by_value),
            [getattr(slot.value, "shape", None) for slot in slots],
        )
        yield
        for slot in snapshot.changed():
            if slot.value is not None and slot.value.shape == shapes[slots.index(slot)] and self._unmentioned:
                self._unmentioned = []
                warnings.warn(
                    f"the buffer {slot.name!r} changes in training, once for each microbatch and not once "
                    f"for the batch, {_FIX}; use microbatches = 1, or change it outside forward_backward",
                    stacklevel=5,
                )

    def follow_first_replica(self) -> None:
        broadcast([slot for slot in self.saved if slot in self.following], self._axis)

    def _warn_of_norms(self) -> None:
        for name, norm in self._norms.items():
            if norm.training or not norm.track_running_stats:
                self._norms = {}
                fix = 'parallel.batch_norm = "sync" takes them over all replicas'
                if self._microbatches > 1:
                    fix = 'only microbatches = 1 with parallel.batch_norm = "sync" is exact'
                warnings.warn(
                    f"{name!r} ({type(norm).__name__}) uses batch statistics, which are taken from a part of "
                    f"the global batch, {_FIX}; {fix}. GroupNorm and LayerNorm do not have this problem",
                    stacklevel=2,
                )
                return


def broadcast(slots: list[Slot], axis: Axis) -> None:
    """Gives all members of an axis the first one's values, in a call for each dtype."""
    if axis.size == 1:
        return
    for dtype in dict.fromkeys(slot.value.dtype for slot in slots):
        tensors = [slot.value.detach() for slot in slots if slot.value.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        axis.broadcast(flat)
        for tensor, piece in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(piece.view(tensor.shape))


def _same(tensor: Tensor | None, copy: Tensor) -> bool:
    if tensor is None or (tensor.shape, tensor.dtype) != (copy.shape, copy.dtype):
        return False
    return tensor.layout != torch.strided or torch.allclose(tensor, copy, 0, 0, equal_nan=True)
