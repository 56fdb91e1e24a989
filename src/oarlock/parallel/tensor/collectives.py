"""The four collectives of a tensor group. Each is the backward pass of another."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.parallel.lazy import lazily


def enter(full: Tensor, group: dist.ProcessGroup) -> Tensor:
    """For a tensor of which each rank makes a different use, so that its gradient is a sum."""
    return _exchange(full, group, _keep, _sum) if full.requires_grad else full


def add_up(partial: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _exchange(partial, group, _sum, _keep)


def gather(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Along the last axis."""
    return _exchange(part, group, _gather, _slice)


def scatter(full: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Along the last axis."""
    return _exchange(full, group, _slice, _gather)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup, there: Any, back: Any) -> Any:
        ctx.inverse = group, back, there
        return there(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        group, back, _ = ctx.inverse
        result = _exchange(gradient, *ctx.inverse) if torch.is_grad_enabled() else back(gradient, group)
        return result, None, None, None


_exchange: Callable[..., Tensor] = _Exchange.apply


def _keep(tensor: Tensor, _: dist.ProcessGroup) -> Tensor:
    return tensor


def _sum(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    def all_reduce(part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    return lazily(all_reduce, tensor, tensor.shape)


def _gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    def all_gather(part: Tensor) -> Tensor:
        parts = [part.new_empty(part.shape) for _ in range(group.size())]
        dist.all_gather(parts, part.contiguous(), group)
        return torch.cat(parts, -1)

    return lazily(all_gather, tensor, (*tensor.shape[:-1], tensor.shape[-1] * group.size()))


def _slice(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    return tensor.chunk(group.size(), -1)[group.rank()].clone(memory_format=torch.contiguous_format)
