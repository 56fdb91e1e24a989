"""Compares results that should be equal but for rounding."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oarlock.world import tree

_SAMPLE = 1 << 12


def sample(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: (tensor.numel() // _SAMPLE) | 1].clone()


def rounding(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    """The relative difference that rounding may cause in a model that computes in these dtypes."""
    step = max(torch.finfo(dtype).eps for dtype in (*dtypes, torch.float32) if dtype.is_floating_point)
    if device.type != "cpu":
        # Accelerators may multiply float32 with as few digits as float16 has.
        step = max(step, torch.finfo(torch.float16).eps)
    return float(max(step**0.5 / 4, 8 * step))


def agree(first: Any, second: Any, tolerance: float) -> bool:
    """Whether the tensors in two results are equal but for rounding."""
    ours, theirs = tree.tensors(first), tree.tensors(second)
    return len(ours) == len(theirs) and all(
        _close(*pair, tolerance) for pair in zip(ours, theirs, strict=True)
    )


def _close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    if first.shape != second.shape or not torch.equal(first.isnan(), second.isnan()):
        return False
    if not first.numel():
        return True
    first, second = (
        tensor.detach().cpu().to(torch.cdouble).nan_to_num(0, 0, 0).flatten() for tensor in (first, second)
    )
    # Not the largest error: rounding alone can send a few tokens to another expert.
    error = (first - second).abs().kthvalue(1 + first.numel() * 9 // 10).values
    return bool(error <= tolerance * first.abs().square().mean().sqrt() + torch.finfo(torch.float32).eps)
