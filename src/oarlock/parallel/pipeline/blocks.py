"""Puts the pipeline between a model and the calls of its blocks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from oarlock._torch_compat.modules import in_backward, in_custom_function
from oarlock.errors import ConfigError
from oarlock.parallel import lazy
from oarlock.parallel.buffers import protected
from oarlock.parallel.pipeline.side_effects import SideEffects
from oarlock.parallel.plan import BlockPlan
from oarlock.parallel.slots import buffer_slots
from oarlock.world import rng


@dataclass(eq=False)
class Block:
    index: int
    plan: BlockPlan
    module: nn.Module
    draws: bool = False
    """From Python's or NumPy's generator."""
    changed_objects: list[Any] = field(default_factory=list)

    def replay(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        """Runs the block's code for its side effects, on lazy tensors."""

        def hidden(value: Any) -> Any:
            return lazy.hidden(value) if isinstance(value, Tensor) and value.is_floating_point() else value

        with protected(buffer_slots(self.module)):
            forward(*map(hidden, args), **{key: hidden(value) for key, value in kwargs.items()})


class Visitor(Protocol):
    effects: SideEffects | None

    def visit(self, block: Block, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Stands for a call of a block."""


class Interceptor:
    def __init__(self, stage: int, device: torch.device) -> None:
        self._stage = stage
        self._device = device
        self._generators = [rng.generators(device)[name] for name in dict.fromkeys(["cpu", device.type])]
        self._visitor: Visitor | None = None
        self._inside = False

    @contextmanager
    def visiting(self, visitor: Visitor) -> Iterator[None]:
        self._visitor = visitor
        try:
            yield
        finally:
            self._visitor = None

    def call(self, block: Block, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return forward(*args, **kwargs)
        if self._visitor is None and not in_backward():
            raise ConfigError(
                "no rank holds all of a pipelined module, so it cannot be called; call the model that "
                "parallelize returned under torch.no_grad(), or use its forward_backward, evaluate or predict"
            )
        foreign = block.plan.stage not in (None, self._stage)
        if in_custom_function() or (self._visitor is None and foreign):
            raise ConfigError(
                f"the model's own checkpointing around {block.plan.name!r} is reentrant or spans stages; "
                "turn it off, and set parallel.activation_checkpointing = true"
            )
        seed = hash((torch.initial_seed(),))
        self._inside = True
        try:
            return (
                self._visitor.visit(block, forward, args, kwargs)
                if self._visitor
                else forward(*args, **kwargs)
            )
        finally:
            self._inside = False
            # What comes next draws the same numbers, whether the block ran, was skipped or was recomputed.
            for generator in rng.generators(self._device).values() if block.draws else self._generators:
                generator.seed(seed)

    def watch(self, block: Block, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Goes inside recomputation, which keeps a block's arguments for its own ends."""
        if self._visitor is None or self._visitor.effects is None:
            return forward(*args, **kwargs)
        return self._visitor.effects.run(block.module, block.changed_objects, forward, args, kwargs)
