"""One chunk's forward and backward pass for one microbatch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from oarlock.parallel.blocks import Block
from oarlock.parallel.microbatches import Microbatch
from oarlock.parallel.pipeline.intercept import Interceptor
from oarlock.parallel.pipeline.route import Output, Route
from oarlock.parallel.slots import swapped
from oarlock.parallel.task import Task
from oarlock.world.tree import flatten, unflatten

# What a call returned, but for the values: its skeleton, and each tensor's shape and dtype.
Form = tuple[bytes, tuple[tuple[tuple[int, ...], torch.dtype], ...]]


@dataclass
class Parcel:
    """What travels between chunks: outputs on the way forward, their gradients on the way back."""

    tensors: dict[Output, Tensor] = field(default_factory=dict)
    forms: list[Form] = field(default_factory=list)
    """For every call so far."""
    strayed: bool = False
    """The microbatch has left the route, and the later chunks need not bother."""


class _Leave(BaseException):
    """Abandons the user's function. It is no Exception, so that the function does not catch it."""


class Chunk:
    def __init__(self, route: Route, index: int, received: Parcel, device: torch.device) -> None:
        self._device = device
        self._route = route
        self._index = index
        self._received = received.tensors
        self._start = route.ends[index - 1] if index else 0
        self._is_last = index == len(route.ends) - 1
        self._calls = 0
        self._blanks: dict[tuple[tuple[int, ...], torch.dtype], Tensor] = {}
        self._parcel = Parcel(dict(received.tensors), received.forms, received.strayed)
        self._postponed: Callable[[], None] | None = None
        self.result: Any = None

    def forward(self, interceptor: Interceptor, task: Task, microbatch: Microbatch) -> Parcel:
        route, parcel = self._route, self._parcel
        if not parcel.strayed and (self._is_last or self._start < route.ends[self._index]):
            # The code before our blocks is replayed, perhaps on NaN, and must not update statistics again.
            foreign = [slot for slot in route.changing if slot.name not in route.needs[self._index]]
            try:
                with swapped((slot, slot.value.clone()) for slot in foreign):
                    self.result = interceptor.run(task, microbatch.copy(), self._visit)
                parcel.strayed = not self._is_last or self._calls != len(route.calls)
            except _Leave:
                pass
        self._blanks.clear()
        onward = route.onward[self._index]
        parcel.tensors = {key: value for key, value in parcel.tensors.items() if _travels(key, value, onward)}
        return parcel

    def backward(self, gradients: dict[Output, Tensor], loss: Tensor | None, *, hurry: bool) -> Parcel:
        """The gradients of what was received. To `hurry` leaves those of the parameters for `catch_up`."""
        roots = [self._parcel.tensors[key] for key in gradients] if loss is None else [loss]
        given = list(gradients.values()) or None
        inputs = {key: value for key, value in self._received.items() if value.requires_grad}
        found: tuple[Tensor | None, ...]
        if hurry and roots and inputs and _can_run_twice(roots):
            found = torch.autograd.grad(
                roots, list(inputs.values()), given, retain_graph=True, allow_unused=True
            )
            self._postponed = partial(torch.autograd.backward, roots, given)
        else:
            if roots:
                torch.autograd.backward(roots, given)
            found = tuple(value.grad for value in inputs.values())
        return Parcel({key: value for key, value in zip(inputs, found, strict=True) if value is not None})

    def catch_up(self) -> None:
        if self._postponed:
            self._postponed()

    def _visit(self, block: Block, run: Callable[[], Any]) -> Any:
        route, parcel, call = self._route, self._parcel, self._calls
        if call == len(route.calls) or route.calls[call] is not block:
            parcel.strayed = True
            raise _Leave
        self._calls += 1
        if call < self._start:
            return self._replay(call)
        output = run()
        if self._is_last:
            return output
        done = self._calls == route.ends[self._index]
        skeleton, tensors = flatten(output)
        parcel.forms.append((skeleton, tuple((tuple(tensor.shape), tensor.dtype) for tensor in tensors)))
        for position, tensor in enumerate(tensors):
            if _travels(key := Output(call, position), tensor, route.onward[self._index]):
                # The model may yet change it in place, which later chunks will replay.
                parcel.tensors[key] = tensor if done else tensor.clone()
        if done:
            raise _Leave
        return output

    def _replay(self, call: int) -> Any:
        skeleton, forms = self._parcel.forms[call]
        tensors = []
        for position, form in enumerate(forms):
            if (received := self._received.get(Output(call, position))) is not None:
                tensors.append(received.clone())
                continue
            if form not in self._blanks:
                self._blanks[form] = torch.full(form[0], math.nan, dtype=form[1], device=self._device)
            tensors.append(self._blanks[form])
        return unflatten(skeleton, tensors)


def _can_run_twice(roots: list[Tensor]) -> bool:
    """PyTorch's own operations can. A custom one, such as a fused kernel, may use up what it saved."""
    pending, seen = [root.grad_fn for root in roots], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction":
                return False
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return True


def _travels(key: Output, tensor: Tensor, onward: frozenset[Any]) -> bool:
    """Other outputs are replayed as NaN, which shows if they were needed. Integers have no such value."""
    return key in onward or not tensor.is_floating_point()
