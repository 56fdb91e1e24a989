"""Checks the arguments of each c10d method, and turns them into collectives."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock._torch_compat.c10d import is_traced
from oarlock.errors import CollectiveError
from oarlock.shm import calls
from oarlock.transport.interface import DTYPE_CODES, Collective, NeedsGloo

Tensors = Sequence[Tensor]
Request = tuple[list[Collective], Tensors]
"""What to run, and the tensors that the call's future holds."""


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


def only(items: Sequence[Any]) -> Any:
    """Gloo alone still takes several tensors a rank."""
    if len(items) != 1:
        raise NeedsGloo(announce=True)
    return items[0]


def _require_count(what: str, tensor: Tensor, expected: int) -> None:
    if tensor.numel() != expected:
        raise CollectiveError(f"{what} has {tensor.numel()} elements, but needs {expected}")


def _require_alike(name: str, like: Tensor, *tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise CollectiveError(f"{name} got both {like.dtype} and {tensor.dtype}; give it one dtype")


def _require_one_a_rank(name: str, size: int, like: Tensor, tensors: Tensors) -> None:
    if len(tensors) != size:
        raise CollectiveError(
            f"{name} got a list of {len(tensors)} tensors, but needs one for each of {size} ranks"
        )
    _require_alike(name, like, *tensors)


def _count_of(pieces: Tensors) -> int:
    counts = {piece.numel() for piece in pieces}
    return counts.pop() if len(counts) == 1 else calls.UNEVEN


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _in_place_reduction(kind: int, tensor: Tensor, op: Any, root: int = 0) -> Collective:
    reduction, factor = reduction_of(op, tensor.dtype)
    tensor = _real(tensor)
    return Collective(kind, tensor.dtype, tensor.numel(), tensor, tensor, reduction, root, factor)


def _split_rows(what: str, tensor: Tensor, splits: Sequence[int], size: int) -> list[Tensor]:
    rows = tensor.shape[0] if tensor.dim() else 1
    if not splits and rows % size:
        raise CollectiveError(f"all_to_all's {what} has {rows} rows, which {size} ranks cannot share equally")
    if splits and (len(splits) != size or sum(splits) != rows or min(splits) < 0):
        raise CollectiveError(
            f"all_to_all's {what} has {rows} rows for {size} ranks, but its splits are {splits}"
        )
    return list(torch.atleast_1d(tensor.detach()).split_with_sizes(splits or [rows // size] * size))


class Translator(Staging):
    """For one call on one group. It has a method for each of the group's, with the same arguments."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def barrier(self, opts: Any) -> Request:
        return [Collective(calls.BARRIER)], []

    def allreduce(self, tensors: Tensors, opts: Any) -> Request:
        return [_in_place_reduction(calls.ALL_REDUCE, self.update(only(tensors)), opts.reduceOp)], tensors

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Request:
        collectives, storages = [], set()
        for tensor in tensors:
            # They run one after another, and what is in the list twice, as tied weights are, must count once.
            storage = tensor.untyped_storage().data_ptr() if is_plain(tensor) else None
            plain = self.update(tensor, copy=storage in storages)
            collectives.append(_in_place_reduction(calls.ALL_REDUCE, plain, opts.reduceOp))
            storages.add(storage)
        return collectives, tensors

    def reduce(self, tensors: Tensors, opts: Any) -> Request:
        tensor = (self.update if self.rank == opts.rootRank else self.read)(only(tensors))
        return [_in_place_reduction(calls.REDUCE, tensor, opts.reduceOp, opts.rootRank)], tensors

    def broadcast(self, tensors: Tensors, opts: Any) -> Request:
        root = opts.rootRank
        tensor = (self.read if self.rank == root else self.write)(only(tensors))
        return [Collective(calls.BROADCAST, tensor.dtype, tensor.numel(), tensor, tensor, root=root)], tensors

    def _all_gather_list(self, outputs: Tensors, source: Tensor) -> Collective:
        source, targets = self.read(source), [self.write(output) for output in outputs]
        _require_one_a_rank("all_gather", self.size, source, targets)
        _require_count("this rank's own entry of all_gather's list", targets[self.rank], source.numel())
        return Collective(calls.ALL_GATHER, source.dtype, _count_of(targets), source, targets)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Request:
        return [self._all_gather_list(only(outputs), only(inputs))], outputs[0]

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Request:
        if any(len(row) != len(inputs) for row in outputs):
            raise CollectiveError(
                f"each list of all_gather_coalesced needs {len(inputs)} tensors, one for each input"
            )
        collectives = [
            self._all_gather_list([row[index] for row in outputs], source)
            for index, source in enumerate(inputs)
        ]
        return collectives, [tensor for row in outputs for tensor in row]

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any) -> Request:
        source, target = self.read(source), self.write(output)
        count = source.numel()
        _require_alike("all_gather", source, target)
        _require_count("all_gather's output", target, self.size * count)
        return [Collective(calls.ALL_GATHER, source.dtype, count, source, target)], [output]

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Request:
        pairs = zip(outputs, inputs, strict=True)
        return [self.all_gather_single(*pair, opts)[0][0] for pair in pairs], outputs

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Request:
        source, root, targets = self.read(only(inputs)), opts.rootRank, None
        if self.rank == root:
            targets = [self.write(output) for output in only(outputs)]
            _require_one_a_rank("gather", self.size, source, targets)
            for target in targets:
                _require_count("a tensor of gather's list", target, source.numel())
        collective = Collective(calls.GATHER, source.dtype, source.numel(), source, targets, root=root)
        return [collective], outputs[0] if targets else []

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Request:
        target, root, sources = self.write(only(outputs)), opts.rootRank, None
        if self.rank == root:
            sources = [self.read(source) for source in only(inputs)]
            _require_one_a_rank("scatter", self.size, target, sources)
            for source in sources:
                _require_count("a tensor of scatter's list", source, target.numel())
        return [Collective(calls.SCATTER, target.dtype, target.numel(), sources, target, root=root)], outputs

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Request:
        target, sources = self.write(only(outputs)), [self.read(source) for source in only(inputs)]
        _require_one_a_rank("reduce_scatter", self.size, target, sources)
        _require_count("reduce_scatter's output", target, sources[self.rank].numel())
        reduction, factor = reduction_of(opts.reduceOp, target.dtype)
        target, sources = _real(target), [_real(source) for source in sources]
        collective = Collective(calls.REDUCE_SCATTER, target.dtype, _count_of(sources), sources, target)
        return [collective._replace(reduction=reduction, factor=factor)], outputs

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any) -> Request:
        source, target = self.read(source), self.write(output)
        _require_alike("reduce_scatter", source, target)
        _require_count("reduce_scatter's input", source, self.size * target.numel())
        reduction, factor = reduction_of(opts.reduceOp, target.dtype)
        source, target = _real(source), _real(target)
        collective = Collective(calls.REDUCE_SCATTER, target.dtype, target.numel(), source, target)
        return [collective._replace(reduction=reduction, factor=factor)], [output]

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Request:
        pairs = zip(outputs, inputs, strict=True)
        return [self.reduce_scatter_single(*pair, opts)[0][0] for pair in pairs], outputs

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Request:
        sources, targets = [*map(self.read, inputs)], [*map(self.write, outputs)]
        like = only(sources[:1])
        _require_one_a_rank("all_to_all", self.size, like, sources)
        _require_one_a_rank("all_to_all", self.size, like, targets)
        return [Collective(calls.ALL_TO_ALL, like.dtype, calls.UNEVEN, sources, targets)], outputs

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any,
    ) -> Request:
        source, target = self.read(source), self.write(output)
        _require_alike("all_to_all", source, target)
        sources = _split_rows("input", source, input_splits, self.size)
        targets = _split_rows("output", target, output_splits, self.size)
        return [Collective(calls.ALL_TO_ALL, source.dtype, calls.UNEVEN, sources, targets)], [output]
