"""A model in a checkpoint: a mapping from the module's own keys to its tensors."""

from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from oarlock._torch_compat.modules import uncompiled
from oarlock.checkpoint import values
from oarlock.checkpoint.entry import Plan, Saved
from oarlock.checkpoint.tensors import Incoming, Outgoing
from oarlock.checkpoint.values import Json
from oarlock.errors import CheckpointError
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.state import state_of


class ModelEntry:
    def __init__(self, name: str, model: ParallelModel | nn.Module) -> None:
        self.name = name
        self.type = "Module"
        if isinstance(model, nn.Module):
            model = uncompiled(model)
        self.synced = isinstance(model, ParallelModel | DistributedDataParallel)
        """Whether ranks that hold the same parameter are sure to agree on its values."""
        self.state = state_of(model.module if isinstance(model, DistributedDataParallel) else model)
        meta = self.state.shapes.keys() - self.state.tensors.keys()
        if meta and not isinstance(model, ParallelModel):
            raise CheckpointError(
                f"{min(meta)} is on the meta device, which holds no values; under a pipeline, pass what "
                "parallelize returned"
            )

    def encode(self, tensors: Outgoing) -> Json:
        parameters = {id(parameter) for parameter in self.state.parameters.values()}
        items = []
        for key, value in self.state.tensors.items():
            where = f"{self.name}/{self.state.aliases.get(key, key)}"
            if _is_extra_state(key, value):
                items.append([key, tensors.encode(value, where)])
            else:
                name = tensors.add(where, value, synced=self.synced and id(value) in parameters)
                items.append([key, {"type": "tensor", "name": name}])
        return values.mapping(items)

    def plan(self, saved: Saved, tensors: Incoming) -> Plan:
        nodes = values.entries(saved.joined())
        state = dict(self.state.tensors)
        plan = Plan(lambda: self._hand_back(state), unclaimed=nodes.keys() - state.keys())
        for key, value in self.state.tensors.items():
            first = self.state.aliases.get(key, key)
            if key not in nodes:
                plan.differences.append(f"{key} is not in the checkpoint")
            elif _is_extra_state(key, value):
                state[key] = tensors.decode(nodes[key], like=value)
            elif (shape := tensors.stored[nodes[key]["name"]].shape) != list(value.shape):
                plan.differences.append(f"{key} has shape {list(value.shape)}, and {shape} in the checkpoint")
            elif first == key:
                tensors.into(nodes[key], value)
            elif first in nodes and nodes[first] != nodes[key]:
                plan.differences.append(f"{key} is tied to {first}, and was not in the checkpoint")
        return plan

    def _hand_back(self, state: dict[str, Any]) -> None:
        """Parameters and buffers were read in place. Extra state, and copies made by hooks, need this."""
        module = self.state.module
        live = {id(tensor) for tensor in chain(module.parameters(), module.buffers())}
        if any(id(value) not in live for value in state.values()):
            self.state.load(state)


def _is_extra_state(key: str, value: object) -> bool:
    """Whether it came from a module's `get_extra_state`, and so may be anything."""
    return key.rpartition(".")[2] == "_extra_state" or not isinstance(value, torch.Tensor)
