"""Parameters that every rank holds whole.

They are DTensors too, since `foreach` optimizers refuse a mix. The model's code sees plain tensors.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oarlock.parallel.blocks import Block, wrap_forward
from oarlock.parallel.slots import Slot, swapped


def as_plain_tensors(weights: Iterable[Slot]) -> AbstractContextManager[None]:
    return swapped((slot, _plain(value)) for slot in weights if is_replicated(value := slot.value))


def keep_plain(root: nn.Module, blocks: list[Block], weights: list[Slot]) -> None:
    """Repeats `as_plain_tensors` where a forward pass can begin anew, or meet other tensors in the slots.

    FSDP and a pipeline's trace bring a block's parameters only for its call, and a model's own
    checkpointing may call any of its modules again during the backward pass.
    """
    slots = {id(slot.value): slot for slot in weights}
    whole = {block.module for block in blocks}
    for module in root.modules():
        if own := [slots[id(each)] for each in module.parameters(module in whole) if id(each) in slots]:
            wrap_forward(module, partial(_with_plain_tensors, own))


def _with_plain_tensors(
    weights: list[Slot], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not any(isinstance(slot.value, DTensor) for slot in weights):
        return forward(*args, **kwargs)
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
