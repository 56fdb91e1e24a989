"""The places where DTensor and FSDP2 treat a parameter's shard in a way that would lose or falsify values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_aten = torch.ops.aten
_RANDOM = (
    _aten.uniform_.default,
    _aten.normal_.default,
    _aten.bernoulli_.float,
    _aten.rand_like.default,
    _aten.randn_like.default,
)


def on_data_assigned(assign: Callable[[DTensor, Tensor], bool]) -> None:
    """`tensor.data = value` changes the wrapper, and not the shard. `assign` says if it took over."""
    plain: Any = Tensor.data

    def set_data(tensor: DTensor, value: Tensor) -> None:
        if not assign(tensor, value):
            plain.__set__(tensor, value)

    DTensor.data = property(plain.__get__, set_data)  # type: ignore[assignment]


def replace_local(tensor: DTensor, part: Tensor) -> None:
    """Earlier aliases keep the old values, as they do after `tensor.data = value`."""
    tensor._local_tensor = part


def adopt_replaced_shards(unit: nn.Module) -> None:
    """FSDP2 keeps a padded view of each shard, and renews it only in `load_state_dict` and `to`."""
    state = unit._get_fsdp_state()  # type: ignore[operator]
    for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
        for parameter in group.fsdp_params:
            parameter.reset_sharded_param()


def on_random_fill(fill: Callable[[Callable[[Tensor], Tensor], DTensor], Tensor | None]) -> None:
    """On the CPU, DTensor gives every shard the same draws. `fill(op, tensor)` returns None to let it."""
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        def call(tensor: Tensor) -> Any:
            return op(tensor, *args[1:], **kwargs)

        if (result := fill(call, args[0])) is not None:
            return result
        handler = handlers.pop(op)
        try:
            return call(args[0])
        finally:
            handlers[op] = handler

    handlers.update(dict.fromkeys(_RANDOM, handle))
