"""What a checkpoint needs of a model, under any layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oarlock._torch_compat.modules import uncompiled_key
from oarlock.parallel.axes import Axes
from oarlock.parallel.context import RngState
from oarlock.parallel.pipeline.p2p import P2P
from oarlock.parallel.slots import gathered
from oarlock.world.tree import flatten, unflatten


@dataclass
class ModelState:
    module: nn.Module
    parameters: dict[str, nn.Parameter]
    """What the optimizer gets on this rank, under the module's own names."""
    tensors: dict[str, Any]
    """The live entries of the state dict that this rank holds: its parameters, all buffers, extra state."""
    shapes: dict[str, tuple[torch.Size, torch.dtype]]
    """For every tensor of the whole model."""
    aliases: dict[str, str]
    """For each later key of a tied tensor, its first key."""
    rng: RngState | None

    def load(self, entries: dict[str, Any]) -> None:
        """Hands entries of `tensors` that are not live, such as extra state, back to the module."""
        # Only the module's own state dict carries the versions by which its layers read theirs.
        state = self.module.state_dict(keep_vars=True)
        for key in list(state):
            if (name := uncompiled_key(key)) in entries:
                state[key] = entries[name]
            else:
                del state[key]
        self.module.load_state_dict(state, strict=False)

    def random(self) -> dict[str, int]:
        """The same on every rank, and of use under any layout."""
        if self.rng is None:
            return {}
        return {"seed": self.rng.seed, "step": self.rng.step} | (
            {"model": self.rng.model} if self.rng.model else {}
        )

    def set_random(self, state: dict[str, int]) -> None:
        if self.rng and state:
            self.rng.seed, self.rng.step, self.rng.model = state["seed"], state["step"], state.get("model")


class Parallel(Protocol):
    """What `parallelize` returns."""

    @property
    def module(self) -> nn.Module: ...

    @property
    def _rng(self) -> RngState: ...

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...


def state_of(model: Parallel | nn.Module) -> ModelState:
    module, rng = (model, None) if isinstance(model, nn.Module) else (model.module, model._rng)
    entries = _entries(module)
    shapes = {key: (value.shape, value.dtype) for key, value in entries.items() if isinstance(value, Tensor)}
    held = {key: value for key, value in entries.items() if not _is_elsewhere(value)}
    parameters = {uncompiled_key(name): parameter for name, parameter in model.named_parameters()}
    return ModelState(module, parameters, held, shapes, _aliases(entries), rng)


@torch.no_grad()
def gather_state(module: nn.Module, axes: Axes) -> dict[str, Any]:
    """Brings the entries to rank 0 one by one, so that no other rank holds more than one of them in full."""
    entries = _entries(module)
    holdings = axes.pipeline.gather({key for key, value in entries.items() if not _is_elsewhere(value)})
    collects = axes.data.index == axes.tensor.index == 0
    p2p = P2P(axes.pipeline)
    aliases, copies = _aliases(entries), {}
    for key, value in entries.items():
        if key in aliases:
            continue
        stage = next(stage for stage, keys in enumerate(holdings) if key in keys)
        if stage == axes.pipeline.index:
            structure, tensors = flatten(gathered(value) if isinstance(value, DTensor) else value)
            if collects and stage:
                p2p.send(0, structure, tensors)
        elif axes.world.index == 0:
            structure, tensors = p2p.receive(stage)
        if axes.world.index == 0:
            copies[key] = unflatten(structure, [each.detach().to("cpu", copy=True) for each in tensors])
    p2p.flush()
    return {key: copies[aliases.get(key, key)] for key in entries} if axes.world.index == 0 else {}


def _aliases(entries: dict[str, Any]) -> dict[str, str]:
    tensors = {key: id(value) for key, value in entries.items() if not key.endswith("_extra_state")}
    first = {tensor: key for key, tensor in reversed(tensors.items())}
    return {key: first[tensor] for key, tensor in tensors.items() if first[tensor] != key}


def _entries(module: nn.Module) -> dict[str, Any]:
    return {uncompiled_key(key): value for key, value in module.state_dict(keep_vars=True).items()}


def _is_elsewhere(value: Any) -> bool:
    """A pipeline stage lists the other stages' parameters and extra state on the meta device."""
    return isinstance(value, Tensor) and value.is_meta
