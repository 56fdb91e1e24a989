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

from oarlock._torch_compat.dtensor import adopt_replaced_shards
from oarlock._torch_compat.modules import after_backward, in_backward
from oarlock.errors import ConfigError
from oarlock.parallel.axes import Axis
from oarlock.parallel.ddp import GradientAverager
from oarlock.parallel.hooks import GradientHooks
from oarlock.parallel.parameters import TemporaryCopy
from oarlock.parallel.slots import Slot, chunk, local
from oarlock.world import tree

_NO_MORE = 2**40


class _Unit(nn.Module):
    """What FSDP wraps, in place of the user's module. It sees only a call's tensors and token."""

    def __init__(self, modules: list[nn.Module], weights: list[Slot]) -> None:
        super().__init__()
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


class _Weight:
    """A parameter's shard, and the gathered copy that FSDP puts in its place."""

    def __init__(self, slot: Slot, shard: Tensor) -> None:
        self.slot = slot
        self.shard = shard
        self.copy = TemporaryCopy(slot.value)
        self._trainable = shard.requires_grad
        slot.value.__dict__ = vars(shard)

    def align_requires_grad(self) -> None:
        """The script may have switched it on either, as peft does inside a loss."""
        gathered = self.copy.tensor
        if gathered.requires_grad != self._trainable or self.shard.requires_grad != self._trainable:
            self._trainable = not self._trainable
            gathered.requires_grad_(self._trainable)
            self.shard.requires_grad_(self._trainable)


class Fsdp:
    """Gradient synchronisation, and the gathering of parameters, under FSDP."""

    def __init__(
        self,
        module: nn.Module,
        blocks: dict[str, list[Slot]],
        rest: list[Slot],
        mesh: DeviceMesh,
        axis: Axis,
        *,
        pipelined: bool,
    ) -> None:
        """Shards parameters that need no values yet. `start` follows once the shards have them."""
        self.after_own_backward: Callable[[], None] = lambda: None
        self._mesh = mesh
        self._axis = axis
        self._pipelined = pipelined
        self.names = list(blocks)
        self._tokens: list[Tensor] | None = None
        self._seed = torch.zeros((), device=axis.device, requires_grad=True)
        self._inside: int | None = None
        self._used: dict[Slot, bool] = {}
        self._checks_values = False
        self._weights: dict[Slot, _Weight] = {}

        # FSDP takes one dtype in a unit, so a block may be several.
        self._blocks = [
            [_Unit([module.get_submodule(name)], slots) for slots in _by_dtype(weights)]
            for name, weights in blocks.items()
        ]
        for index, units in enumerate(self._blocks):
            for unit in units:
                # The backward pass would at once gather the last block and prefetch the one before it.
                # A pipeline keeps all for the whole step.
                _shard(unit, mesh, reshard=not pipelined and index < len(self._blocks) - 2)
        first, *others = _by_dtype(rest) or [[]]
        self._outer = [_Unit([module], slots) for slots in others]
        inner = [unit for units in self._blocks for unit in units]
        self._outer.insert(0, _Unit([module, *self._outer, *inner], first))
        for unit in reversed(self._outer):
            _shard(unit, mesh, reshard=False)
        self._units = self._outer + inner
        self._by_name = {slot.name: (slot, unit) for unit in self._units for slot in unit.weights}

    def start(self, replicated: list[Tensor], hooks: GradientHooks) -> None:
        self._replicated = GradientAverager(replicated, self._axis)
        self._hooks = hooks
        self._shards = {slot: slot.value for slot, _ in self._by_name.values()}
        for unit in self._units:
            adopt_replaced_shards(unit)
        # FSDP takes the first unit that runs for the root.
        with torch.no_grad(), self._all_gathered():
            pass

    def adopt_new_values(self, name: str) -> None:
        if name in self._by_name:
            slot, unit = self._by_name[name]
            if slot.value is not self._shards[slot]:
                raise ConfigError(_written(slot))
            adopt_replaced_shards(unit)

    @contextmanager
    def step(self, *, check: bool) -> Iterator[None]:
        self._used, self._checks_values = {}, check
        if self._pipelined:
            with self._all_gathered() as token:
                yield
                self._look_at(self._units)
                token.backward()
        else:
            with self.inference():
                yield
        self._finish()

    @contextmanager
    def inference(self) -> Iterator[None]:
        try:
            if self._pipelined:
                self._idle_pass()
            yield
        finally:
            self._reshard()

    def run(self, forward: Callable[[], Tensor | None], *, train: bool, is_last: bool) -> None:
        # Each microbatch is reduced by itself: to accumulate first would take full gradients on every rank.
        loss, token = self._forward(forward)
        if train:
            (token if loss is None else token + loss).backward()

    def join(self) -> None:
        self._await_turn(_NO_MORE)

    def call(self, forward: Callable[[], Any]) -> Any:
        with self.inference():
            output, token = self._forward(forward)
        if not torch.is_grad_enabled():
            return output
        token.register_hook(self._reduce_afterwards)
        structure, tensors = tree.flatten(output)
        return tree.unflatten(
            structure, [each + token.to(each.dtype) if each.requires_grad else each for each in tensors]
        )

    def call_block(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        units = self._blocks[index]
        if self._tokens is None or self._inside is not None:
            if (slot := units[0].weights[0]).value is self._shards[slot]:
                raise ConfigError(self._why_sharded(self.names[index]))
            return forward(*args, **kwargs)
        self._await_turn(2 * index + torch.is_grad_enabled())
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        keys = [key for key, value in arguments.items() if isinstance(value, Tensor) and value.requires_grad]

        def work(*tensors: Tensor) -> Any:
            arguments.update(zip(keys, tensors, strict=True))
            output = forward(*map(arguments.get, range(len(args))), **{key: arguments[key] for key in kwargs})
            self._look_at(units)
            return output

        self._inside = index
        try:
            output = self._run(units, work, *(arguments[key] for key in keys))
        finally:
            self._inside = None
        for part in () if torch.compiler.is_compiling() else tree.tensors(output):
            if part.grad_fn:
                part.grad_fn.register_prehook(self._refuse_early_backward)
        return output

    @contextmanager
    def _all_gathered(self) -> Iterator[Tensor]:
        try:
            yield self._idle_pass()
        finally:
            self._reshard()

    def _forward(self, forward: Callable[[], Any]) -> tuple[Any, Tensor]:
        """The result, and a zero from which the backward pass reaches every call of a unit."""

        def work() -> Any:
            result = forward()
            self.join()
            self._look_at(self._units)
            return result

        return self._pass(work)

    def _idle_pass(self) -> Tensor:
        return self._pass(lambda: [self._run(units, lambda: None) for units in self._blocks])[1]

    def _pass(self, work: Callable[[], Any]) -> tuple[Any, Tensor]:
        tokens = self._tokens = []
        try:
            return self._run(self._outer, work), torch.stack(tokens).sum()
        finally:
            self._tokens = None

    def _run(self, units: list[_Unit], work: Callable[..., Any], *tensors: Tensor) -> Any:
        assert self._tokens is not None
        unit, results = units[0], []

        def enter(*given: Tensor) -> None:
            for slot in unit.weights:
                if slot not in self._weights:
                    self._weights[slot] = _Weight(slot, self._shards[slot])
                self._weights[slot].align_requires_grad()
            results.append(self._run(units[1:], work, *given) if units[1:] else work(*given))

        self._tokens.append(unit(enter, partial(self._leave, unit), self._seed, *tensors))
        return results.pop()

    def _look_at(self, units: list[_Unit]) -> None:
        """Takes over what the script did to gathered parameters, or refuses it, before they are freed."""
        for unit in units:
            for weight in map(self._weights.__getitem__, unit.weights):
                if weight.slot.value is weight.shard:
                    continue
                weight.align_requires_grad()
                if self._checks_values or weight.copy.may_have_changed():
                    weight.copy.reset()
                    if not self._equals_shard(weight):
                        raise ConfigError(_written(weight.slot))

    def _equals_shard(self, weight: _Weight) -> bool:
        last = self._mesh.ndim - 1
        own = chunk(
            local(weight.copy.tensor).detach(), 0, self._mesh.size(last), self._mesh.get_local_rank(last)
        )
        shard = local(weight.shard).detach()
        return not own.numel() or torch.equal(own, shard) or torch.allclose(own, shard, 0, 0, equal_nan=True)

    def _await_turn(self, wanted: int) -> None:
        while (first := int(self._axis.lowest([wanted])[0])) != wanted:
            index, with_gradients = divmod(first, 2)
            with torch.set_grad_enabled(bool(with_gradients)):
                self._run(self._blocks[index], lambda: None)

    def _leave(self, unit: _Unit, _: Tensor) -> None:
        """Runs just before FSDP reduces the unit's gradients, and gives zeros to those that lack one."""
        for slot in unit.weights:
            parameter, shard = slot.value, self._shards[slot]
            if parameter is not shard and parameter.requires_grad:
                self._used[slot] = self._used.get(slot, shard.grad is not None) or parameter.grad is not None
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

    def _reduce_afterwards(self, _: Tensor) -> None:
        """The script has called `backward` itself."""

        def finish() -> None:
            self._finish()
            self._hooks.fire()
            self.after_own_backward()

        if self._hooks.exist_anywhere():
            self._hooks.suspend()
        # Queued from a callback, it comes after the one that FSDP is about to queue.
        after_backward(lambda: after_backward(finish))

    def _finish(self) -> None:
        """Takes the zeros back from parameters that no replica used."""
        filled = [slot for slot in self._shards if slot in self._used]
        for slot, used in zip(filled, self._axis.any([self._used[slot] for slot in filled]), strict=True):
            if not used:
                self._shards[slot].grad = None
        self._used, self._checks_values = {}, False
        self._replicated.begin()
        self._replicated.finish()

    def _reshard(self) -> None:
        for unit in self._units:
            assert isinstance(unit, FSDPModule)
            unit.reshard()

    def _refuse_early_backward(self, _: object) -> None:
        if self._tokens is not None:
            raise ConfigError(
                "loss_fn takes gradients through blocks that FSDP has already freed; pass blocks=[] to "
                "parallelize, which gathers the model as a whole"
            )

    def _why_sharded(self, name: str) -> str:
        if self._inside is not None:
            return (
                f"block {self.names[self._inside]!r} calls block {name!r}; leave one of them out of blocks="
            )
        if in_backward():
            return (
                f"the model's own checkpointing recomputes {name!r} where FSDP has not gathered it; "
                "turn that off, and set parallel.activation_checkpointing = true"
            )
        return f"{name!r} is sharded; call the model that parallelize returned, or use its evaluate()"


def _written(slot: Slot) -> str:
    return (
        f"{slot.name!r} was changed during the forward pass, where FSDP has only a gathered copy of it; make "
        "the change after optimizer.step(), or before parallelize"
    )


def _by_dtype(slots: list[Slot]) -> list[list[Slot]]:
    dtypes = dict.fromkeys(slot.value.dtype for slot in slots)
    return [[slot for slot in slots if slot.value.dtype == dtype] for dtype in dtypes]


def _shard(unit: _Unit, mesh: DeviceMesh, *, reshard: bool) -> None:
    own = {id(slot.value) for slot in unit.weights}
    others = {parameter for parameter in unit.parameters() if id(parameter) not in own}
    fully_shard(unit, mesh=mesh, reshard_after_forward=reshard, ignored_params=others)
