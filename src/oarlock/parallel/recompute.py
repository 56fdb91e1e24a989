"""Activation checkpointing of a block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from oarlock.parallel import lazy
from oarlock.parallel.slots import buffer_slots, swapped
from oarlock.world import rng, tree


class Recomputed:
    """The second run sees the arguments and buffers that the first saw, and changes neither again."""

    def __init__(self, block: nn.Module) -> None:
        self._buffers = buffer_slots(block)

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or lazy.is_deferring():
            return forward(*args, **kwargs)
        arguments = tree.copy_objects((args, kwargs))
        buffers = [(slot, slot.value.clone()) for slot in self._buffers if slot.value is not None]
        # `checkpoint` restores only torch's generators.
        state = rng.get_state()
        first = [(args, kwargs)]

        def run(*_: torch.Tensor) -> Any:
            if first:
                positional, keywords = first.pop()
                return forward(*positional, **keywords)
            positional, keywords = tree.copy_objects(arguments)
            with swapped((slot, value.clone()) for slot, value in buffers), rng.preserved():
                rng.set_state(state)
                return forward(*positional, **keywords)

        # The tensors tell `checkpoint` which devices' random state to restore.
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        return checkpoint(run, *tensors, use_reentrant=False)
