"""An optimizer in a checkpoint."""

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import torch

from oarlock.checkpoint import values
from oarlock.checkpoint.state import LoadPlan, ModelEntry, SavedState
from oarlock.checkpoint.tensors import TensorsToLoad, TensorsToSave
from oarlock.checkpoint.values import Json
from oarlock.errors import CheckpointError

# These say which parameters a group has here and how this device computes, not what is computed.
_LOCAL_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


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
        self._optimizer, self._models = optimizer, models
        self._present = optimizer.state_dict()
        self._groups = self._name_groups()

    def _model_parameters(self) -> list[_NamedParameter]:
        return [
            _NamedParameter(
                key if model is self._models[0] else f"{model.name}/{key}", -1, parameter, model.synced
            )
            for model in self._models
            for key, parameter in model.state.parameters.items()
        ]

    def _name_groups(self) -> list[_ParamGroup]:
        known = {id(member.parameter): member for member in reversed(self._model_parameters())}
        groups = []
        outside = 0
        for live, packed in zip(self._optimizer.param_groups, self._present["param_groups"], strict=True):
            groups.append(_ParamGroup(packed, []))
            for parameter, index in zip(live["params"], packed["params"], strict=True):
                if id(parameter) in known:
                    name, _, _, synced = known[id(parameter)]
                elif parameter.is_meta:
                    continue  # another pipeline stage's
                else:
                    name, synced = f"(parameter {outside} outside the models)", False
                    outside += 1
                groups[-1].members.append(_NamedParameter(name, index, parameter, synced))
        return groups

    def encode(self, tensors: TensorsToSave) -> Json:
        groups, options, numbers, states = [], [], [], []
        for packed, members in self._groups:
            shared = {key: value for key, value in packed.items() if key not in _LOCAL_OPTIONS}
            groups.append(tensors.encode(shared, f"{self.name}/options"))
            for member in members:
                options.append([member.name, groups[-1]])
                numbers.append([member.name, len(groups) - 1])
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
                ["group", values.mapping(numbers)],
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
        added = self._added_groups(parts)
        groups: list[dict[str, Any]] = []

        def finish() -> None:
            for packed, members in added:
                self._optimizer.add_param_group({**packed, "params": [m.parameter for m in members]})
            self._optimizer.load_state_dict({**top, "state": state, "param_groups": groups})

        claimed = {member.name for _, members in [*self._groups, *added] for member in members}
        plan = LoadPlan(finish, unclaimed=options.keys() - claimed)
        if added:
            plan.warnings.append(
                f"the {self.name} has been given the checkpoint's further groups, and now has "
                f"{len(parts['groups'])}. Do not add them again."
            )
        plan.differences += [
            f"{m.name} is frozen, but was trained in a group added later; unfreeze it before load"
            for _, members in added
            for m in members
            if m.name in states and not m.parameter.requires_grad
        ]
        left = set().union(*(model.left for model in self._models))
        for number, (packed, members) in enumerate([*self._groups, *added]):
            names = [member.name for member in members if member.name in options]
            if members and not names and number >= len(parts["groups"]):
                plan.warnings.append(
                    f"the {self.name}'s group {number} is not in the checkpoint, and starts afresh."
                )
            else:
                plan.differences += [
                    f"{m.name} is not in the checkpoint" for m in members if m.name not in options
                ]
            if other := next((name for name in names if options[name] != options[names[0]]), None):
                plan.differences.append(
                    f"{names[0]} and {other} are in one group, and were not in the checkpoint"
                )
            # A group may be empty on this stage. Its options still matter to a scheduler.
            found = [options[names[0]]] if names else parts["groups"][number : number + 1]
            groups.append({**packed, **(tensors.decode(found[0]) if found else {})})
            for member in members:
                present = self._present["state"].get(member.key)
                if member.name not in options or id(member.parameter) in left:
                    state |= {member.key: present} if present else {}
                elif member.name in states:
                    state[member.key] = tensors.decode_for_parameter(
                        states[member.name], present, member.parameter
                    )
        return plan

    def _added_groups(self, parts: dict[str, Json]) -> list[_ParamGroup]:
        """The saved groups after this optimizer's last, if it has none of their parameters."""
        numbers = values.entries(parts["group"]) if "group" in parts else {}
        later = range(len(self._groups), len(parts["groups"]))
        if not numbers or any(numbers.get(m.name) in later for _, members in self._groups for m in members):
            return []
        keys = count(sum(len(packed["params"]) for packed, _ in self._groups))
        local = {name: value for name, value in self._optimizer.defaults.items() if name in _LOCAL_OPTIONS}
        groups = []
        for number in later:
            members = [
                m._replace(key=next(keys)) for m in self._model_parameters() if numbers.get(m.name) == number
            ]
            packed = {**local, "params": [member.key for member in members]}
            if "param_names" in self._groups[0].packed:
                packed["param_names"] = [member.name for member in members]
            groups.append(_ParamGroup(packed, members))
        return groups
