"""Extra forward passes that check a layout, and must leave no trace in the model."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from oarlock._torch_compat.modules import compiler_loaded
from oarlock.parallel.buffers import Snapshot
from oarlock.parallel.slots import buffer_slots
from oarlock.world.tree import flatten


@contextmanager
def rehearsal(module: nn.Module) -> Iterator[None]:
    """Turns gradients off, and afterwards restores buffers and attributes that are numbers."""
    buffers = Snapshot(buffer_slots(module))
    numbers = [
        (
            part,
            {key: value for key, value in vars(part).items() if value is None or type(value) in (int, float)},
        )
        for part in module.modules()
    ]
    try:
        with torch.inference_mode(False), torch.no_grad(), _uncompiled():
            yield
    finally:
        buffers.restore()
        for part, before in numbers:
            attributes = vars(part)
            attributes.update(
                {key: before[key] for key in before if type(attributes.get(key)) in (int, float)}
            )


def _uncompiled() -> AbstractContextManager[Any]:
    """The checks have to see each operation. Merely to ask the compiler would take a second to import it."""
    return torch.compiler.set_stance("force_eager") if compiler_loaded() else nullcontext()


def rounding(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    """The relative difference that rounding may cause in a model that computes in these dtypes."""
    step = max(torch.finfo(dtype).eps for dtype in (*dtypes, torch.float32) if dtype.is_floating_point)
    if device.type != "cpu":
        # Accelerators may multiply float32 with as few digits as float16 has.
        step = max(step, torch.finfo(torch.float16).eps)
    return float(step**0.5 / 4)


def agree(first: Any, second: Any, tolerance: float) -> bool:
    """Whether the floating-point tensors in two results are equal but for rounding."""
    ours, theirs = flatten(first)[1], flatten(second)[1]
    return len(ours) == len(theirs) and all(
        _close(*pair, tolerance) for pair in zip(ours, theirs, strict=True)
    )


def _close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    if first.shape != second.shape or not torch.equal(first.isnan(), second.isnan()):
        return False
    if not first.is_floating_point() or not first.numel():
        return True
    first, second = (tensor.double().nan_to_num(0, 0, 0).flatten() for tensor in (first, second))
    # Not the largest error: rounding alone can send a few tokens to another expert.
    error = (first - second).abs().kthvalue(1 + first.numel() * 9 // 10).values
    return bool(error <= tolerance * first.square().mean().sqrt() + torch.finfo(torch.float32).eps)
