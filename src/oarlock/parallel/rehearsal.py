"""Extra forward passes that check a layout, and must leave no trace in the model."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from oarlock._torch_compat.modules import compiler_loaded
from oarlock.parallel.buffers import Snapshot
from oarlock.parallel.skeleton import take_apart
from oarlock.parallel.slots import buffer_slots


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


def agree(first: Any, second: Any) -> bool:
    """Whether the tensors in two results differ by no more than rounding can explain."""
    ours, theirs = take_apart(first)[1], take_apart(second)[1]
    return len(ours) == len(theirs) and all(map(_close, ours, theirs))


def _close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not torch.equal(first.isnan(), second.isnan()):
        return False
    if not first.is_floating_point():
        return torch.equal(first, second)
    step = torch.finfo(first.dtype).eps
    if first.device.type != "cpu" and torch.get_float32_matmul_precision() != "highest":
        step = max(step, torch.finfo(torch.float16).eps)
    first, second = (tensor.double().nan_to_num(0, 0, 0) for tensor in (first, second))
    return bool((first - second).norm() <= step**0.5 / 4 * first.norm() + step)
