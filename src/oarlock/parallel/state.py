"""What a checkpoint needs of a model, under any layout."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oarlock._torch_compat.modules import uncompiled_key
from oarlock.parallel.axes import Axes
from oarlock.parallel.pipeline.wire import Wire
from oarlock.parallel.slots import whole
from oarlock.parallel.streams import Streams
from oarlock.world.tree import flatten, unflatten

if TYPE_CHECKING:
    from oarlock.parallel.model import ParallelModel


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
    streams: Streams | None

    def load(self, entries: dict[str, Any]) -> None:
        """Hands entries of `tensors` that are not live, such as extra state, back to the module."""
        keys = {uncompiled_key(key): key for key in self.module.state_dict(keep_vars=True)}
        self.module.load_state_dict({keys[key]: value for key, value in entries.items()}, strict=False)

    def random(self) -> dict[str, int]:
        """The same on every rank, and of use under any layout."""
        return {"seed": self.streams.seed, "step": self.streams.step} if self.streams else {}

    def set_random(self, state: dict[str, int]) -> None:
        if self.streams and state:
            self.streams.seed, self.streams.step = state["seed"], state["step"]


def state_of(model: "ParallelModel | nn.Module") -> ModelState:
    if isinstance(model, nn.Module):
        module, streams = model, None
    else:
        module, streams = model._setting.module, model._setting.streams
    entries = _entries(module)
    shapes = {key: (value.shape, value.dtype) for key, value in entries.items() if isinstance(value, Tensor)}
    held = {key: value for key, value in entries.items() if not _is_elsewhere(value)}
    parameters = {uncompiled_key(name): parameter for name, parameter in model.named_parameters()}
    return ModelState(module, parameters, held, shapes, _aliases(entries), streams)


@torch.no_grad()
def gather_state(module: nn.Module, axes: Axes) -> dict[str, Any]:
    """Brings the entries to rank 0 one by one, so that no other rank holds more than one of them whole."""
    entries = _entries(module)
    holdings = axes.pipeline.gather({key for key, value in entries.items() if not _is_elsewhere(value)})
    collects = axes.data.index == axes.tensor.index == 0
    wire = Wire(axes.pipeline)
    aliases, gathered = _aliases(entries), {}
    for key, value in entries.items():
        if key in aliases:
            continue
        stage = next(stage for stage, keys in enumerate(holdings) if key in keys)
        if stage == axes.pipeline.index:
            skeleton, tensors = flatten(whole(value) if isinstance(value, DTensor) else value)
            if collects and stage:
                wire.send(0, skeleton, tensors)
        elif axes.world.index == 0:
            skeleton, tensors = wire.receive(stage)
        if axes.world.index == 0:
            gathered[key] = unflatten(skeleton, [each.detach().to("cpu", copy=True) for each in tensors])
    wire.flush()
    return {key: gathered[aliases.get(key, key)] for key in entries} if axes.world.index == 0 else {}


def _aliases(entries: dict[str, Any]) -> dict[str, str]:
    tensors = {key: id(value) for key, value in entries.items() if not key.endswith("_extra_state")}
    first = {tensor: key for key, tensor in reversed(tensors.items())}
    return {key: first[tensor] for key, tensor in tensors.items() if first[tensor] != key}


def _entries(module: nn.Module) -> dict[str, Any]:
    return {uncompiled_key(key): value for key, value in module.state_dict(keep_vars=True).items()}


def _is_elsewhere(value: Any) -> bool:
    """A pipeline stage lists the other stages' parameters and extra state on the meta device."""
    return isinstance(value, Tensor) and value.is_meta
