"""Keeps a parameter the script's own, though a rank may hold only a shard of it, or a copy for a while."""

from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from oarlock._torch_compat import dtensor
from oarlock._torch_compat.modules import child_table, forget_gradient_hooks, parameter_table, version
from oarlock.errors import ConfigError
from oarlock.parallel.slots import Slot, distributed_like, gathered, local, own_part

SHARDED = (
    "a sharded parameter was used where this rank holds only a part of it. Call the model that parallelize "
    "returned, and use its full_state_dict() or copy.deepcopy of it. For a penalty on the weights, use the "
    "optimizer's weight_decay. Within loss_fn, leave that module out of blocks= (for FSDP) or tensor_plan="
)

replaced = WeakIdKeyDictionary()
"""The names of the parameters that `parallelize` has replaced with a shard, or dropped."""
used_in_loss = WeakIdKeyDictionary()

_shards = WeakIdKeyDictionary()
_meshes: set[DeviceMesh] = set()
_data_read: set[int] = set()


class _ShardError(ConfigError, RuntimeError):
    """DTensor's own error is a RuntimeError, which a script may catch."""


def explaining_shards(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except RuntimeError as error:
        if "DTensor" in str(error) and not isinstance(error, ConfigError):
            raise _ShardError(SHARDED) from error
        raise


def retire(name: str, parameter: Tensor) -> None:
    replaced[parameter] = name
    if parameter.requires_grad:
        # Its table of hooks is now its successor's.
        forget_gradient_hooks(parameter)
        parameter.register_hook(partial(_refuse_gradient, name))


def note_use_in_loss(parameters: list[Tensor]) -> None:
    used_in_loss.update((parameter, None) for parameter in parameters if parameter.requires_grad)


def manage_shard(name: str, shard: DTensor, on_replaced: Callable[[], None]) -> None:
    """Makes `shard.data = ...` and random fills do what they would do to the full parameter."""
    _patch_dtensor()
    _shards[shard] = name, on_replaced
    _meshes.add(shard.device_mesh)


class TemporaryCopy:
    """Notices writes to a gathered or borrowed copy of a parameter, which would be lost with it."""

    def __init__(self, copy: Tensor) -> None:
        self.tensor = copy
        if type(copy) is nn.Parameter:
            copy.__class__ = _ReportsData
        self.reset()

    def reset(self) -> None:
        self._version = version(self.tensor)
        _data_read.discard(id(self.tensor))

    def may_have_changed(self) -> bool:
        return version(self.tensor) != self._version or id(self.tensor) in _data_read


class _ReportsData(nn.Parameter):
    """A write through `.data` leaves the version as it was."""

    @property
    def data(self) -> Tensor:
        _data_read.add(id(self))
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        # FSDP gathers into this memory, so it must stay the parameter's.
        self.data.copy_(value)


_DATA: Any = Tensor.data


class Structure:
    """Notices a layer or a parameter that was replaced after `parallelize`, outside the layout."""

    def __init__(self, module: nn.Module, slots: list[Slot]) -> None:
        self._module = module
        self._expected = {name: (slot.value, slot.value.dtype) for slot in slots for name in slot.names}
        self._remember()

    def check(self) -> None:
        if self._ids() == self._known and self._dtypes() == self._known_dtypes:
            return
        present = dict(self._module.named_parameters(remove_duplicate=False))
        known = {id(parameter): dtype for parameter, dtype in self._expected.values()}
        kept = set(map(id, present.values()))
        changed = [
            name for name, each in present.items() if each.requires_grad and known.get(id(each)) != each.dtype
        ]
        changed += [
            name for name, (each, _) in self._expected.items() if id(each) not in kept and name in present
        ]
        if changed:
            raise ConfigError(
                f"{changed[0]!r} was added, replaced or converted after parallelize, so the ranks would not "
                "train it together; make that change first, or copy new values into the old parameter"
            )
        self._remember()

    def _remember(self) -> None:
        parts = list(self._module.modules())
        self._tables = [table for part in parts for table in (child_table(part), parameter_table(part))]
        # Holding the objects keeps their ids from being reused.
        self._objects = parts, list(self._module.parameters())
        self._known, self._known_dtypes = self._ids(), self._dtypes()

    def _ids(self) -> list[int]:
        return list(map(id, chain.from_iterable(map(dict.values, self._tables))))

    def _dtypes(self) -> list[torch.dtype]:
        return [parameter.dtype for parameter in self._objects[1]]


@cache
def _patch_dtensor() -> None:
    dtensor.on_data_assigned(_assign)
    dtensor.on_random_fill(_fill)


def _assign(shard: DTensor, value: Tensor) -> bool:
    if shard not in _shards:
        return False
    name, on_replaced = _shards[shard]
    if (value.shape, value.dtype) != (shard.shape, shard.dtype):
        raise ConfigError(
            f"{name!r} is a sharded {shard.dtype} {tuple(shard.shape)}, and its .data cannot become a "
            f"{value.dtype} {tuple(value.shape)}; make that change before parallelize"
        )
    value = value.detach()
    if isinstance(value, DTensor) and value.placements != shard.placements:
        value = gathered(value)
    part = local(value) if isinstance(value, DTensor) else own_part(shard, value)
    dtensor.replace_local(shard, part.to(shard.device, memory_format=torch.contiguous_format, copy=True))
    on_replaced()
    return True


def _fill(draw: Callable[[Tensor], Tensor], tensor: DTensor) -> Tensor | None:
    """Draws the full tensor as one process would, and keeps this rank's part."""
    if tensor.device_mesh not in _meshes or any(placement.is_partial() for placement in tensor.placements):
        return None
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    drawn = draw(blank)
    if drawn is not blank:
        return distributed_like(tensor, own_part(tensor, drawn).clone())
    local(tensor).copy_(own_part(tensor, drawn))
    return tensor


def _refuse_gradient(name: str, _: Tensor) -> NoReturn:
    raise ConfigError(
        f"{name!r} was used through a reference from before parallelize, such as a plain list, and so would "
        "not be trained; read it from its module each time"
    )
