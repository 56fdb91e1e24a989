"""What saving and loading need of an object, and how any object with a `state_dict` provides it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from oarlock.checkpoint import values
from oarlock.checkpoint.manifest import StoredObject
from oarlock.checkpoint.tensors import Incoming, Outgoing
from oarlock.checkpoint.values import Json
from oarlock.data import Batches, position_in


@dataclass
class Saved:
    """An object in a checkpoint, as one rank sees it."""

    stored: StoredObject
    own: int | None
    """Which of the states this very rank saved, if the layout is still the same."""

    def joined(self, where: str = "", conflicts: list[str] | None = None) -> Json:
        """All ranks' states as one. Where they differ, this rank's own counts, or else the lowest rank's."""
        states = self.stored.states
        return values.merge([states[self.own or 0], *states], where, [] if conflicts is None else conflicts)


@dataclass
class Plan:
    """How one rank would load one object."""

    finish: Callable[[], object]
    """To be called once the tensors have been read."""
    differences: list[str] = field(default_factory=list)
    """Why it cannot be loaded."""
    unclaimed: set[str] = field(default_factory=set)
    """Saved keys that this rank has no place for. That is a difference if it is so on every rank."""
    warnings: list[str] = field(default_factory=list)


class Entry(Protocol):
    name: str
    type: str

    def encode(self, tensors: Outgoing) -> Json: ...

    def plan(self, saved: Saved, tensors: Incoming) -> Plan:
        """Changes nothing."""


class StatefulEntry:
    """A scheduler, `Batches`, or anything else with `state_dict` and `load_state_dict`."""

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self.type = type(target).__name__
        self._target = target

    def encode(self, tensors: Outgoing) -> Json:
        return tensors.encode(self._target.state_dict(), self.name)

    def plan(self, saved: Saved, tensors: Incoming) -> Plan:
        conflicts: list[str] = []
        node = saved.joined(self.name, conflicts) if saved.own is None else saved.stored.states[saved.own]
        state = tensors.decode(node, like=self._target.state_dict())
        if isinstance(self._target, Batches):
            position_in(self._target, state)
        plan = Plan(lambda: self._target.load_state_dict(state))
        if conflicts:
            plan.warnings.append(
                f"{conflicts[0]} differed between the ranks that saved it. The layout has changed, so every "
                "rank gets the lowest rank's value."
            )
        return plan
