"""The four exchanges of a tensor group. Each is the backward pass of another."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def enter(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    """For a tensor of which each rank makes a different use, so that its gradient is a sum."""
    return _exchange(whole, group, _keep, _sum) if whole.requires_grad else whole


def add_up(partial: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _exchange(partial, group, _sum, _keep)


def gather(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Along the last axis."""
    return _exchange(part, group, _gather, _slice)


def scatter(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Along the last axis."""
    return _exchange(whole, group, _slice, _gather)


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
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor, group)
    return torch.cat(parts, -1)


def _slice(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    return tensor.chunk(group.size(), -1)[group.rank()].clone(memory_format=torch.contiguous_format)
