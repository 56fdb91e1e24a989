"""FSDP2 for each block, made safe for ranks that do not all run the same code.

FSDP needs every rank to gather the same blocks in the same order, and to have gradients for the same
parameters. So ranks agree on each block before it runs, and one that has no use for it makes an idle call.
A scalar token passes through every call, real or idle, and brings the backward pass there on all ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Replicate

from oarlock._torch_compat.modules import after_backward, in_backward
from oarlock.errors import ConfigError
from oarlock.parallel.axes import Axis
from oarlock.parallel.blocks import Block, wrap_forward
from oarlock.parallel.data import Averager
from oarlock.parallel.microbatches import Microbatch
from oarlock.parallel.slots import Slot, local
from oarlock.parallel.task import Task, checked_loss, differentiable
from oarlock.world.tree import flatten, unflatten

_NO_MORE = 2**40


class _Unit(nn.Module):
    """What FSDP wraps, in place of the user's module. It sees only a call's tensors and token."""

    def __init__(self, name: str, modules: list[nn.Module], weights: list[Slot]) -> None:
        super().__init__()
        self.name = name
        self.held = nn.ModuleList(modules)
        self.weights = weights

    def forward(
        self, work: Callable[..., None], leave: Callable[[Tensor], None], token: Tensor, *tensors: Tensor
    ) -> Tensor:
        # Autograd runs later nodes first, so these two copies enclose the backward pass of `work`.
        token = token.clone()
        if token.requires_grad:
            token.register_hook(leave)
        work(*tensors)
        return token.clone()


class Sharded:
    """The engine for FSDP."""

    def __init__(
        self,
        module: nn.Module,
        blocks: list[Block],
        weights: list[Slot],
        mesh: DeviceMesh,
        axis: Axis,
        *,
        pipelined: bool,
    ) -> None:
        self._axis = axis
        self._tokens: list[Tensor] | None = None
        self._seed = torch.zeros((), device=axis.device, requires_grad=True)
        self._inside: _Unit | None = None
        self._used: dict[Slot, bool] = {}

        # FSDP cannot shard a scalar. As DTensors on the same mesh, they still suit `foreach` optimizers.
        scalars = [slot for slot in weights if not slot.value.ndim]
        rest = [slot for slot in weights if slot.value.ndim]
        self._units = []
        for block in blocks:
            own = [slot for slot in block.weights if slot.value.ndim]
            # A parameter that a block shares is gathered with the rest of the model, for the whole pass.
            if own and set(own) <= set(rest) and not block.shares_weights():
                self._units.append(_Unit(block.name, [block.module], own))
        for unit in self._units:
            # The backward pass would at once gather the last block and prefetch the one before it.
            # A pipeline keeps all for the whole step.
            _shard(unit, mesh, reshard=not pipelined and unit not in self._units[-2:])
        in_units = {slot for unit in self._units for slot in unit.weights}
        self._root = _Unit("", [module, *self._units], [slot for slot in rest if slot not in in_units])
        _shard(self._root, mesh, reshard=False)
        self._shards = {slot: slot.value for slot in rest}
        self._scalars = Averager([self._replicate(slot, mesh) for slot in scalars], axis)
        if not pipelined:
            for index, unit in enumerate(self._units):
                wrap_forward(unit.held[0], partial(self._call_block, index))
        # FSDP takes the first unit that runs for the root.
        with torch.no_grad(), self.gathered():
            pass

    def train(self, task: Task, microbatches: list[Microbatch]) -> list[Tensor]:
        # Each microbatch is reduced by itself: to accumulate first would take whole gradients on every rank.
        losses = []
        with self._reducing():
            for microbatch in self._in_step(microbatches):
                loss, token = self._forward(partial(task, microbatch) if microbatch else None)
                if microbatch:
                    loss = differentiable(checked_loss(loss))
                    losses.append(loss.detach())
                    token = token + loss * microbatch.scale
                token.backward()
        return losses

    def infer(self, task: Task, microbatches: list[Microbatch]) -> list[Any]:
        try:
            results = [
                self._forward(partial(task, each) if each else None)[0]
                for each in self._in_step(microbatches)
            ]
        finally:
            self._reshard()
        return results[: len(microbatches)]

    def call(self, forward: Callable[[], Any]) -> Any:
        try:
            output, token = self._forward(forward)
        finally:
            self._reshard()
        if not torch.is_grad_enabled():
            return output
        token.register_hook(self._reduce_afterwards)
        skeleton, tensors = flatten(output)
        return unflatten(
            skeleton, [each + token.to(each.dtype) if each.requires_grad else each for each in tensors]
        )

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Holds all parameters whole, for a pipeline's forward passes."""
        try:
            self._idle_pass()
            yield
        finally:
            self._reshard()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Holds all parameters whole, for a pipeline's step. Their gradients are reduced once, at the end."""
        try:
            with self._reducing():
                token = self._idle_pass()
                yield
                token.backward()
        finally:
            self._reshard()

    def _in_step(self, microbatches: list[Microbatch]) -> list[Microbatch | None]:
        most = -self._axis.lowest(-len(microbatches))
        return [*microbatches, *[None] * (most - len(microbatches))]

    def _forward(self, forward: Callable[[], Any] | None) -> tuple[Any, Tensor]:
        """The result, and a zero from which the backward pass reaches every call of a unit."""

        def work() -> Any:
            result = forward() if forward else None
            self._await_turn(_NO_MORE)
            return result

        return self._pass(work)

    def _idle_pass(self) -> Tensor:
        return self._pass(lambda: [self._run(unit, lambda: None) for unit in self._units])[1]

    def _pass(self, work: Callable[[], Any]) -> tuple[Any, Tensor]:
        tokens = self._tokens = []
        try:
            return self._run(self._root, work), torch.stack(tokens).sum()
        finally:
            self._tokens = None

    def _run(self, unit: _Unit, work: Callable[..., Any], *tensors: Tensor) -> Any:
        assert self._tokens is not None
        results: list[Any] = []
        token = unit(
            lambda *given: results.append(work(*given)), partial(self._leave, unit), self._seed, *tensors
        )
        self._tokens.append(token)
        return results.pop()

    def _call_block(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        unit = self._units[index]
        if self._tokens is None or self._inside:
            if unit.weights[0].value is self._shards[unit.weights[0]]:
                raise ConfigError(self._why_sharded(unit))
            return forward(*args, **kwargs)
        self._await_turn(2 * index + torch.is_grad_enabled())
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        keys = [key for key, value in arguments.items() if isinstance(value, Tensor) and value.requires_grad]

        def work(*tensors: Tensor) -> Any:
            arguments.update(zip(keys, tensors, strict=True))
            return forward(*map(arguments.get, range(len(args))), **{key: arguments[key] for key in kwargs})

        self._inside = unit
        try:
            output = self._run(unit, work, *(arguments[key] for key in keys))
        finally:
            self._inside = None
        for part in output if isinstance(output, tuple | list) else [output]:
            if isinstance(part, Tensor) and part.grad_fn:
                part.grad_fn.register_prehook(self._refuse_early_backward)
        return output

    def _await_turn(self, wanted: int) -> None:
        while (first := self._axis.lowest(wanted)) != wanted:
            index, with_gradients = divmod(first, 2)
            with torch.set_grad_enabled(bool(with_gradients)):
                self._run(self._units[index], lambda: None)

    def _leave(self, unit: _Unit, _: Tensor) -> None:
        """Runs just before FSDP reduces the unit's gradients, and gives zeros to those that lack one."""
        for slot in unit.weights:
            parameter, shard = slot.value, self._shards[slot]
            if parameter is not shard and parameter.requires_grad:
                self._used[slot] = self._used.get(slot, shard.grad is not None) or parameter.grad is not None
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

    @contextmanager
    def _reducing(self) -> Iterator[None]:
        self._used = {}
        yield
        self._finish()

    def _reduce_afterwards(self, _: Tensor) -> None:
        # Queued from a callback, it comes after the one that FSDP is about to queue.
        after_backward(lambda: after_backward(self._finish))

    def _finish(self) -> None:
        """Takes the zeros back from parameters that no replica used."""
        filled = [slot for slot in self._shards if slot in self._used]
        for slot, used in zip(filled, self._axis.any([self._used[slot] for slot in filled]), strict=True):
            if not used:
                self._shards[slot].grad = None
        self._used = {}
        self._scalars.begin()
        self._scalars.finish()

    def _reshard(self) -> None:
        for unit in (self._root, *self._units):
            assert isinstance(unit, FSDPModule)
            unit.reshard()

    def _refuse_early_backward(self, _: object) -> None:
        if self._tokens is not None:
            raise ConfigError(
                "loss_fn takes gradients through blocks that FSDP has already freed; pass blocks=[] to "
                "parallelize, which gathers the model as a whole"
            )

    def _why_sharded(self, unit: _Unit) -> str:
        if self._inside:
            return f"block {self._inside.name!r} calls block {unit.name!r}; leave one of them out of blocks="
        if in_backward():
            return (
                f"the model's own checkpointing recomputes {unit.name!r} where FSDP has not gathered it; "
                "turn that off, and set parallel.activation_checkpointing = true"
            )
        return f"{unit.name!r} is sharded; call the model that parallelize returned, or use its evaluate()"

    @staticmethod
    def _replicate(slot: Slot, mesh: DeviceMesh) -> Tensor:
        whole = DTensor.from_local(local(slot.value).detach(), mesh, [Replicate()] * mesh.ndim)
        slot.value = nn.Parameter(whole, slot.value.requires_grad)
        return slot.value


def _shard(unit: _Unit, mesh: DeviceMesh, *, reshard: bool) -> None:
    for slot in unit.weights:
        if not slot.value.is_contiguous():
            slot.value.data = slot.value.data.contiguous()
    own = {id(slot.value) for slot in unit.weights}
    others = {parameter for parameter in unit.parameters() if id(parameter) not in own}
    fully_shard(unit, mesh=mesh, reshard_after_forward=reshard, ignored_params=others)
