"""Makes it an error to train a parameter that `parallelize` has replaced with a shard or dropped."""

from functools import cache, partial
from typing import Any, NoReturn
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from oarlock.errors import ConfigError

_names = WeakIdKeyDictionary()
_checked: WeakSet[Optimizer] = WeakSet()


def retire(name: str, parameter: Tensor) -> None:
    _watch_optimizers()
    _names[parameter] = name
    _checked.clear()
    if parameter.requires_grad:
        parameter.register_hook(partial(_refuse_gradient, name))


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _checked:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter in _names:
                raise ConfigError(
                    f"the optimizer holds {_names[parameter]!r} as it was before parallelize, which no "
                    "longer trains; build the optimizer afterwards, from the parallel model's parameters()"
                )
    _checked.add(optimizer)


def _refuse_gradient(name: str, _: Tensor) -> NoReturn:
    raise ConfigError(
        f"{name!r} was used through a reference from before parallelize, such as a plain list, and so would "
        "not be trained; read it from its module each time"
    )
