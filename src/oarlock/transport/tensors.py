"""Turns the tensors and reduce ops that users pass into what the C core can read."""

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock._torch_compat.c10d import is_traced
from oarlock.errors import CollectiveError
from oarlock.shm import calls
from oarlock.transport.interface import NeedsGloo

DTYPE_CODES: dict[torch.dtype, int] = {
    dtype: calls.dtype_code(name, dtype.itemsize)
    for name in calls.DTYPES
    if (dtype := getattr(torch, name, None))
}

# By hash, which is several times quicker than to ask a ReduceOp for its `op`.
REDUCTIONS: dict[int, int] = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp.RedOpType, name.upper()))): number
    for number, name in enumerate(calls.REDUCTIONS)
    if name and number != calls.PREMUL_SUM
}

_ARITHMETIC = {calls.SUM, calls.AVG, calls.PREMUL_SUM}
_ORDERED = _ARITHMETIC | {calls.PRODUCT, calls.MIN, calls.MAX}
_ALL = _ORDERED | {calls.BAND, calls.BOR, calls.BXOR}


def _reductions_for(dtype: torch.dtype) -> set[int]:
    if dtype.is_complex:
        return _ARITHMETIC
    if dtype.is_floating_point:
        return _ORDERED if dtype.itemsize > 1 else set()
    return _ALL - {calls.AVG, calls.PREMUL_SUM} if dtype == torch.bool else _ALL


_SUPPORTED = {dtype: _reductions_for(dtype) for dtype in DTYPE_CODES}
_ORDINARY = (Tensor, torch.nn.Parameter)


def reduction_of(op: dist.ReduceOp, dtype: torch.dtype) -> tuple[int, float]:
    """The core's number for `op`, and this rank's factor."""
    reduction, factor = REDUCTIONS.get(hash(op), calls.PREMUL_SUM), 1.0
    name = calls.REDUCTIONS[reduction]
    if reduction not in _SUPPORTED[dtype]:
        choices = ", ".join(calls.REDUCTIONS[other] for other in sorted(_SUPPORTED[dtype]))
        raise CollectiveError(
            f"cannot use ReduceOp.{name.upper()} on {dtype}; it has {choices or 'no reductions'}"
        )
    if reduction == calls.PREMUL_SUM:
        factor = float(op.__getstate__()[1])  # type: ignore[index]
        if not (dtype.is_floating_point or dtype.is_complex or factor.is_integer()):
            raise CollectiveError(
                f"cannot pre-multiply {dtype} by {factor}; use a whole number or a float tensor"
            )
    return reduction, factor


def is_plain(tensor: Tensor) -> bool:
    """Whether the core can use the tensor's memory as it is."""
    return (
        type(tensor) in _ORDINARY
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and tensor.dtype in DTYPE_CODES
        and not tensor.is_neg()
        and not tensor.is_conj()
    )


class Staging(list[tuple[Tensor, Tensor]]):
    """The outputs of one call that the core cannot write as they are, each with a contiguous buffer."""

    def read(self, tensor: Tensor) -> Tensor:
        if is_plain(tensor):
            return tensor
        with torch.no_grad():
            return _staging_buffer(tensor).copy_(tensor)

    def write(self, tensor: Tensor) -> Tensor:
        if is_plain(tensor):
            return tensor
        self.append((tensor, _staging_buffer(tensor)))
        return self[-1][1]

    def update(self, tensor: Tensor, copy: bool = False) -> Tensor:
        plain = self.read(tensor)
        if copy and plain is tensor:
            plain = tensor.detach().clone()
        if plain is not tensor:
            self.append((tensor, plain))
        return plain

    def copy_back(self) -> None:
        # As with Gloo, autograd does not see the write. Only inference mode may write every tensor.
        with torch.inference_mode():
            for tensor, buffer in self:
                tensor.data.copy_(buffer)


def _staging_buffer(tensor: Tensor) -> Tensor:
    if is_traced(tensor):
        raise NeedsGloo(announce=False)
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.dtype not in DTYPE_CODES:
        raise NeedsGloo(announce=True)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
