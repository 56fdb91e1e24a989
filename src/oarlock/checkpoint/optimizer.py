"""An optimizer in a checkpoint: state and options by parameter name, so that any rank can claim them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from oarlock.checkpoint import values
from oarlock.checkpoint.entry import Plan, Saved
from oarlock.checkpoint.model import ModelEntry
from oarlock.checkpoint.tensors import Incoming, Outgoing
from oarlock.checkpoint.values import Json
from oarlock.errors import CheckpointError

# These say which parameters a group has here and how this device computes, not what is computed.
_LOCAL_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class _Member(NamedTuple):
    name: str
    key: int
    """In the optimizer's state dict."""
    parameter: torch.Tensor
    synced: bool


class _Group(NamedTuple):
    packed: dict[str, Any]
    """As in the optimizer's state dict."""
    members: list[_Member]


class OptimizerEntry:
    def __init__(self, name: str, optimizer: torch.optim.Optimizer, models: Sequence[ModelEntry]) -> None:
        if not models:
            raise CheckpointError("an optimizer's state goes by its parameters' names, so pass the model too")
        self.name = name
        self.type = type(optimizer).__name__
        self._optimizer = optimizer
        self._present = optimizer.state_dict()
        self._groups = self._name_groups(models)

    def _name_groups(self, models: Sequence[ModelEntry]) -> list[_Group]:
        known = {
            id(parameter): (key if model is models[0] else f"{model.name}/{key}", model.synced)
            for model in reversed(models)
            for key, parameter in model.state.parameters.items()
        }
        groups = []
        strangers = 0
        for live, packed in zip(self._optimizer.param_groups, self._present["param_groups"], strict=True):
            groups.append(_Group(packed, []))
            for parameter, index in zip(live["params"], packed["params"], strict=True):
                if id(parameter) in known:
                    name, synced = known[id(parameter)]
                elif parameter.is_meta:
                    continue  # another pipeline stage's
                else:
                    name, synced = f"(parameter {strangers} outside the models)", False
                    strangers += 1
                groups[-1].members.append(_Member(name, index, parameter, synced))
        return groups

    def encode(self, tensors: Outgoing) -> Json:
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

    def plan(self, saved: Saved, tensors: Incoming) -> Plan:
        if saved.stored.type != self.type:
            return Plan(list, [f"it is {self.type}, and was {saved.stored.type} in the checkpoint"])
        parts = values.entries(saved.joined())
        options, states = values.entries(parts["options"]), values.entries(parts["state"])
        top, state = tensors.decode(parts["rest"])
        groups: list[dict[str, Any]] = []
        plan = Plan(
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
