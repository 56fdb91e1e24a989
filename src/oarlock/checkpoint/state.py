"""How each kind of object becomes a stored state, and how a stored state gets back into it."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from oarlock._torch_compat.modules import uncompiled
from oarlock.checkpoint import values
from oarlock.checkpoint.format import StoredObject
from oarlock.checkpoint.tensors import TensorsToLoad, TensorsToSave
from oarlock.checkpoint.values import Json
from oarlock.data import Batches, position_in
from oarlock.errors import CheckpointError
from oarlock.parallel.model import ParallelModel
from oarlock.parallel.state import state_of

# These say which parameters a group has here and how this device computes, not what is computed.
_LOCAL_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


@dataclass
class SavedState:
    """An object in a checkpoint, as one rank sees it."""

    stored: StoredObject
    own: int | None
    """Which of the states this very rank saved, if the layout is still the same."""

    def joined(self, where: str = "", conflicts: list[str] | None = None) -> Json:
        """All ranks' states as one. Where they differ, this rank's own counts, or else the lowest rank's."""
        states = self.stored.states
        return values.merge([states[self.own or 0], *states], where, [] if conflicts is None else conflicts)


@dataclass
class LoadPlan:
    """How one rank would load one object."""

    finish: Callable[[], object]
    """To be called once the tensors have been read."""
    differences: list[str] = field(default_factory=list)
    """Why it cannot be loaded."""
    unclaimed: set[str] = field(default_factory=set)
    """SavedState keys that this rank has no place for. That is a difference if it is so on every rank."""
    warnings: list[str] = field(default_factory=list)


class Entry(Protocol):
    name: str
    type: str

    def encode(self, tensors: TensorsToSave) -> Json: ...

    def plan(self, saved: SavedState, tensors: TensorsToLoad) -> LoadPlan:
        """Changes nothing."""


class StatefulEntry:
    """A scheduler, `Batches`, or anything else with `state_dict` and `load_state_dict`."""

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self.type = type(target).__name__
        self._target = target if _is_stateful(target) else _Dict(target)

    def encode(self, tensors: TensorsToSave) -> Json:
        return tensors.encode(self._target.state_dict(), self.name)

    def plan(self, saved: SavedState, tensors: TensorsToLoad) -> LoadPlan:
        conflicts: list[str] = []
        node = saved.joined(self.name, conflicts) if saved.own is None else saved.stored.states[saved.own]
        state = tensors.decode(node, like=self._target.state_dict())
        if isinstance(self._target, Batches):
            position_in(self._target, state)
        plan = LoadPlan(lambda: self._target.load_state_dict(state))
        if conflicts:
            plan.warnings.append(
                f"{conflicts[0]} differed between the ranks that saved it. The layout has changed, so every "
                "rank gets the lowest rank's value."
            )
        return plan


class _Dict:
    """Gives a plain dict the two methods. Loading replaces its items."""

    def __init__(self, items: dict[Any, Any]) -> None:
        # Loading into a state dict would change that copy, and leave its owner as it was.
        if hasattr(items, "_metadata") or items.keys() >= {"state", "param_groups"}:
            raise CheckpointError("pass the module or the optimizer itself, not its state_dict()")
        self._items = items

    def state_dict(self) -> dict[Any, Any]:
        return dict(self._items)

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        self._items.clear()
        self._items.update(state)


class ModelEntry:
    """A mapping from the module's own keys to its tensors."""

    def __init__(self, name: str, model: ParallelModel | nn.Module) -> None:
        self.name = name
        self.type = "Module"
        if isinstance(model, nn.Module):
            model = uncompiled(model)
        self.synced = isinstance(model, ParallelModel | DistributedDataParallel)
        """Whether ranks that hold the same parameter are sure to agree on its values."""
        self._model = model.module if isinstance(model, DistributedDataParallel) else model
        self.state = state_of(self._model)
        meta = self.state.shapes.keys() - self.state.tensors.keys()
        if meta and not isinstance(model, ParallelModel):
            raise CheckpointError(
                f"{min(meta)} is on the meta device, which holds no values; under a pipeline, pass what "
                "parallelize returned"
            )

    def encode(self, tensors: TensorsToSave) -> Json:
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

    def plan(self, saved: SavedState, tensors: TensorsToLoad) -> LoadPlan:
        nodes = values.entries(saved.joined())
        state = dict(self.state.tensors)
        plan = LoadPlan(lambda: self._hand_back(state), unclaimed=nodes.keys() - state.keys())
        reshaped = {}
        for key, value in self.state.tensors.items():
            first = self.state.aliases.get(key, key)
            if key not in nodes:
                plan.differences.append(f"{key} is not in the checkpoint")
            elif _is_extra_state(key, value):
                state[key] = tensors.decode(nodes[key], like=value)
            elif (shape := tensors.stored[nodes[key]["name"]].shape) != list(value.shape):
                reshaped[key] = f"{key} has shape {list(value.shape)}, and {shape} in the checkpoint"
            elif first == key:
                tensors.into(nodes[key], value)
            elif first in nodes and nodes[first] != nodes[key]:
                plan.differences.append(f"{key} is tied to {first}, and was not in the checkpoint")
        buffers = [key for key in reshaped if not isinstance(state[key], nn.Parameter | DTensor)]
        resized = self._accepted({key: tensors.read_now(nodes[key], state[key].device) for key in buffers})
        state |= resized
        plan.differences += [line for key, line in reshaped.items() if key not in resized]
        return plan

    @torch.no_grad()
    def _accepted(self, buffers: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those for which the module resizes its own, as quantization observers do.

        Only its `load_state_dict` can tell, so this calls it, and then puts every buffer back.
        """
        if not buffers:
            return {}
        state, module = self.state, self.state.module
        present = {key: state.tensors[key].clone() for key in buffers}
        before = [
            (m, name, b, b.clone()) for m in module.modules() for name, b in m.named_buffers(recurse=False)
        ]
        try:
            with suppress(RuntimeError):
                state.load(state.tensors | buffers)
            shapes = state_of(self._model).shapes
            return {key: buffer for key, buffer in buffers.items() if shapes[key][0] == buffer.shape}
        finally:
            with suppress(RuntimeError):
                state.load(state.tensors | present)
            for owner, name, buffer, copy in before:
                buffer.data = buffer.copy_(copy) if buffer.shape == copy.shape else copy
                setattr(owner, name, buffer)

    def _hand_back(self, state: dict[str, Any]) -> None:
        """Parameters and buffers were read in place. Extra state, new shapes and hooks' copies need this."""
        module = self.state.module
        live = {id(tensor) for tensor in chain(module.parameters(), module.buffers())}
        if any(id(value) not in live for value in state.values()):
            self.state.load(state)


def _is_extra_state(key: str, value: object) -> bool:
    """Whether it came from a module's `get_extra_state`, and so may be anything."""
    return key.rpartition(".")[2] == "_extra_state" or not isinstance(value, torch.Tensor)


class _NamedParameter(NamedTuple):
    name: str
    key: int
    """In the optimizer's state dict."""
    parameter: torch.Tensor
    synced: bool


class _ParamGroup(NamedTuple):
    packed: dict[str, Any]
    """As in the optimizer's state dict."""
    members: list[_NamedParameter]


class OptimizerEntry:
    """State and options by parameter name, so that any rank can claim them."""

    def __init__(self, name: str, optimizer: torch.optim.Optimizer, models: Sequence[ModelEntry]) -> None:
        if not models:
            raise CheckpointError("an optimizer's state goes by its parameters' names, so pass the model too")
        self.name = name
        self.type = type(optimizer).__name__
        self._optimizer = optimizer
        self._present = optimizer.state_dict()
        self._groups = self._name_groups(models)

    def _name_groups(self, models: Sequence[ModelEntry]) -> list[_ParamGroup]:
        known = {
            id(parameter): (key if model is models[0] else f"{model.name}/{key}", model.synced)
            for model in reversed(models)
            for key, parameter in model.state.parameters.items()
        }
        groups = []
        outside = 0
        for live, packed in zip(self._optimizer.param_groups, self._present["param_groups"], strict=True):
            groups.append(_ParamGroup(packed, []))
            for parameter, index in zip(live["params"], packed["params"], strict=True):
                if id(parameter) in known:
                    name, synced = known[id(parameter)]
                elif parameter.is_meta:
                    continue  # another pipeline stage's
                else:
                    name, synced = f"(parameter {outside} outside the models)", False
                    outside += 1
                groups[-1].members.append(_NamedParameter(name, index, parameter, synced))
        return groups

    def encode(self, tensors: TensorsToSave) -> Json:
        groups, options, states = [], [], []
        for packed, members in self._groups:
            shared = {key: value for key, value in packed.items() if key not in _LOCAL_OPTIONS}
            groups.append(tensors.encode(shared, f"{self.name}/options"))
            for member in members:
                options.append([member.name, groups[-1]])
                if (state := self._present["state"].get(member.key)) is not None:
                    where = f"{self.name}/{member.name}"
                    states.append([member.name, tensors.encode(state, where, synced=member.synced)])
        # Some optimizers keep more: at the top of their state dict, or in "state" under a key of their own.
        top = {key: value for key, value in self._present.items() if key not in ("state", "param_groups")}
        loose = {key: value for key, value in self._present["state"].items() if not isinstance(key, int)}
        return values.mapping(
            [
                ["groups", groups],
                ["options", values.mapping(options)],
                ["state", values.mapping(states)],
                ["rest", tensors.encode([top, loose], self.name)],
            ]
        )

    def plan(self, saved: SavedState, tensors: TensorsToLoad) -> LoadPlan:
        if saved.stored.type != self.type:
            return LoadPlan(list, [f"it is {self.type}, and was {saved.stored.type} in the checkpoint"])
        parts = values.entries(saved.joined())
        options, states = values.entries(parts["options"]), values.entries(parts["state"])
        top, state = tensors.decode(parts["rest"])
        groups: list[dict[str, Any]] = []
        plan = LoadPlan(
            lambda: self._optimizer.load_state_dict({**top, "state": state, "param_groups": groups}),
            unclaimed=options.keys() - {member.name for _, members in self._groups for member in members},
        )
        for number, (packed, members) in enumerate(self._groups):
            plan.differences += [
                f"{m.name} is not in the checkpoint" for m in members if m.name not in options
            ]
            names = [member.name for member in members if member.name in options]
            if other := next((name for name in names if options[name] != options[names[0]]), None):
                plan.differences.append(
                    f"{names[0]} and {other} are in one group, and were not in the checkpoint"
                )
            # A group may be empty on this stage. Its options still matter to a scheduler.
            found = [options[names[0]]] if names else parts["groups"][number : number + 1]
            groups.append({**packed, **(tensors.decode(found[0]) if found else {})})
            for member in members:
                if member.name in states:
                    present = self._present["state"].get(member.key)
                    state[member.key] = tensors.decode_for_parameter(
                        states[member.name], present, member.parameter
                    )
        return plan


def entries_of(objects: Sequence[Any]) -> tuple[list[Entry], list[ModelEntry]]:
    """An entry for each object, and those of them that are models. Only the order within a kind matters."""
    if not objects:
        raise CheckpointError("no objects were given; pass the model, the optimizer and so on after the path")
    seen: Counter[str] = Counter()
    named = {}
    for target in objects:
        kind = _kind_of(target)
        seen[kind] += 1
        named[kind if seen[kind] == 1 else f"{kind} {seen[kind]}"] = kind, target
    models = [ModelEntry(name, target) for name, (kind, target) in named.items() if kind == "model"]
    others: list[Entry] = [
        OptimizerEntry(name, target, models) if kind == "optimizer" else StatefulEntry(name, target)
        for name, (kind, target) in named.items()
        if kind != "model"
    ]
    return [*models, *others], models


def _kind_of(target: Any) -> str:
    if isinstance(target, ParallelModel | nn.Module):
        return "model"
    if isinstance(target, torch.optim.Optimizer):
        return "optimizer"
    if isinstance(target, Batches):
        return "batches"
    if _is_stateful(target):
        return type(target).__name__
    if isinstance(target, dict):
        return "dict"
    raise CheckpointError(
        f"a {type(target).__name__} has no state_dict and load_state_dict; pass the objects themselves, "
        "and keep plain values in a dict"
    )


def _is_stateful(target: Any) -> bool:
    return all(callable(getattr(target, method, None)) for method in ("state_dict", "load_state_dict"))
