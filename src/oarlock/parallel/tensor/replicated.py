"""Parameters that every rank holds whole.

They are DTensors too, since `foreach` optimizers refuse a mix. The model's code sees plain tensors.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.parallel.slots import Slot, swapped


def as_plain_tensors(weights: Iterable[Slot]) -> AbstractContextManager[None]:
    return swapped((slot, _plain(value)) for slot in weights if is_replicated(value := slot.value))


def with_plain_tensors(weights: list[Slot], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with as_plain_tensors(weights):
        return forward(*args, **kwargs)


def is_replicated(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and all(placement.is_replicate() for placement in tensor.placements)


def _plain(tensor: Any) -> Tensor:
    plain: Tensor = tensor.to_local()
    if plain.grad_fn is not None:
        # The terms of a sum get one and the same gradient, which autograd cannot see inside a DTensor.
        plain.register_hook(torch.clone)
    return plain
