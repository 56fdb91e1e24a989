"""Lends parameters to the stages that need them but do not own them, as with tied embeddings."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from oarlock.parallel.pipeline.split import Stages
from oarlock.parallel.pipeline.wire import Wire
from oarlock.parallel.slots import Slot, like, local, swapped


class Loans:
    """All stages go through the loans in the same order."""

    def __init__(self, stages: Stages, stage: int, wire: Wire) -> None:
        self._owner = stages.owner
        self._stage = stage
        self._wire = wire

    def fetch(self, slot: Slot, parameter: Tensor, borrowers: list[int]) -> Tensor:
        """A copy for each borrower. `parameter` is the real one on its owner, and elsewhere a stand-in."""
        owner = self._owner[slot]
        if self._stage == owner:
            for stage in borrowers:
                if stage != owner:
                    self._wire.send(stage, parameter.requires_grad, [local(parameter)])
            self._wire.flush()
        elif self._stage in borrowers:
            trainable, (part,) = self._wire.receive(owner)
            return nn.Parameter(like(parameter, part), trainable)
        return parameter

    @contextmanager
    def lent(self, borrowers: Mapping[Slot, list[int]]) -> Iterator[None]:
        with swapped((slot, self.fetch(slot, slot.value, stages)) for slot, stages in borrowers.items()):
            yield

    def repay(self, borrowers: Mapping[Slot, list[int]]) -> None:
        """Adds the copies' gradients to the owners'."""
        for slot, stages in borrowers.items():
            parameter, owner = slot.value, self._owner[slot]
            if self._stage in stages:
                self._wire.send(owner, None, [] if parameter.grad is None else [local(parameter.grad)])
            elif self._stage == owner:
                for stage in stages:
                    for part in self._wire.receive(stage)[1]:
                        add_gradient(parameter, like(parameter, part))
        self._wire.flush()


def add_gradient(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = gradient
    else:
        local(parameter.grad).add_(local(gradient))
