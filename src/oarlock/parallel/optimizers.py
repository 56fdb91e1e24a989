"""Stock optimizers that cannot work on a part of the model as they are: each is helped, or refused."""

from collections.abc import Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from oarlock._torch_compat.optim import Update, wrap_updates_that_need_whole_tensors
from oarlock.errors import ConfigError
from oarlock.parallel.slots import whole

_parts = WeakIdKeyDictionary()


def prepare_optimizers(parameters: Iterable[Tensor]) -> None:
    """For the parameters of a model that no rank holds whole."""
    _parts.update((parameter, None) for parameter in parameters)
    _install()


@cache
def _install() -> None:
    wrap_updates_that_need_whole_tensors(_on_whole_tensors)
    register_optimizer_step_pre_hook(_refuse_lbfgs)


def _on_whole_tensors(update: Update) -> Update:
    """Gathers one parameter at a time with its state, updates it, and keeps this rank's part."""

    @wraps(update)
    def gathering(*lists: list[Any], **options: Any) -> None:
        if not lists or not any(isinstance(each, DTensor) and each in _parts for each in lists[0]):
            update(*lists, **options)
            return
        for entries in zip(*lists, strict=True):
            gathered = [whole(entry) if isinstance(entry, DTensor) else entry for entry in entries]
            update(*([tensor] for tensor in gathered), **options)
            for entry, result in zip(entries, gathered, strict=True):
                if isinstance(entry, DTensor):
                    mesh, placements = entry.device_mesh, entry.placements
                    entry.copy_(distribute_tensor(result, mesh, placements, src_data_rank=None))

    return gathering


def _refuse_lbfgs(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if isinstance(optimizer, torch.optim.LBFGS) and any(
        parameter in _parts for parameter in optimizer.param_groups[0]["params"]
    ):
        raise ConfigError(
            "LBFGS treats all parameters as one vector, and under this layout a rank holds a part of them; "
            "use another optimizer, or data parallelism alone"
        )
