"""Collectives across hosts: shared memory within each host, and Gloo between their first ranks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from oarlock.shm import calls
from oarlock.shm.calls import Call
from oarlock.system import memory
from oarlock.transport.failures import PostedCall
from oarlock.transport.interface import Buffers, Collective
from oarlock.transport.single_host import POLL_SECONDS, SingleHost

_TAG = 0x6F61726C
"""Of our own messages on the group's Gloo backend, which need no place in the order of its collectives."""

_NO_TIMEOUT = timedelta(days=20)
_SMALL_BYTES = 256 << 10
_SWAP_BYTES = 4 << 20  # above it, Gloo's ring is faster, as it adds while it receives

# Half types accumulate in float32. Gloo reduces none of the others.
_REDUCED_AS = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.int16, torch.uint16, torch.uint32, torch.uint64), torch.int64),
    torch.bool: torch.uint8,
}
_ON_TRUTH_VALUES = {calls.SUM: calls.MAX, calls.PRODUCT: calls.MIN}
_COMBINE: dict[int, Callable[..., Tensor]] = {
    calls.SUM: torch.add,
    calls.PRODUCT: torch.mul,
    calls.MIN: torch.minimum,
    calls.MAX: torch.maximum,
    calls.BAND: torch.bitwise_and,
    calls.BOR: torch.bitwise_or,
    calls.BXOR: torch.bitwise_xor,
}


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _pieces(place: Buffers, size: int) -> list[Tensor]:
    """The bytes of each rank's piece."""
    if isinstance(place, Tensor):
        return list(_bytes_of(place).tensor_split(size))
    return [_bytes_of(tensor) for tensor in place or []]


def _single(place: Buffers) -> Tensor:
    assert isinstance(place, Tensor)
    return place.data


class TwoLevel:
    """Runs one collective at a time, and blocks until it is done.

    `hosts` lists the group ranks on each host. `leaders` joins the first rank of each, and is None in the
    others; `flat` joins all ranks. Setting `stopped` ends a wait for the network.
    """

    def __init__(
        self,
        rank: int,
        hosts: Sequence[Sequence[int]],
        local: SingleHost,
        leaders: Any,
        flat: dist.ProcessGroup,
    ) -> None:
        self.local = local
        self.stopped = False
        self._rank, self._hosts, self._leaders, self._flat = rank, hosts, leaders, flat
        self._positions = {
            other: (host, position)
            for host, ranks in enumerate(hosts)
            for position, other in enumerate(ranks)
        }
        self._size = len(self._positions)
        self._host = self._positions[rank][0]

    def compare(self, collective: Collective) -> list[PostedCall] | None:
        """Returns every rank's call if they do not all match. No rank gets past this before all are in it."""
        ours = collective.call
        theirs = [Call(*row) for row in self._swap_numbers(ours)]
        if any(call != ours for call in theirs):
            return [(call, [], []) for call in theirs]
        if ours.elements != calls.UNEVEN:
            return None
        sends, expects = (
            [place.nbytes] * self._size
            if isinstance(place, Tensor)
            else [piece.nbytes for piece in place or []]
            for place in (collective.source, collective.target)
        )
        splits = self._swap_numbers([*sends, *expects])
        posted: list[PostedCall] = [(ours, row[: self._size], row[self._size :]) for row in splits]
        ranks = range(self._size)
        return None if all(posted[a][1][b] == posted[b][2][a] for a in ranks for b in ranks) else posted

    def run(self, collective: Collective) -> None:
        kind, _, _, source, target, _, root, _, _ = collective
        if kind in (calls.ALL_REDUCE, calls.REDUCE, calls.REDUCE_SCATTER):
            self._reduce(collective)
        elif kind == calls.BROADCAST:
            self._broadcast(_bytes_of(_single(source)), root)
        elif kind == calls.ALL_GATHER:
            targets = _pieces(target, self._size)
            rows = self._all_gather(_bytes_of(_single(source)), max(map(len, targets)))
            for piece, row in zip(targets, rows, strict=True):
                piece.copy_(row[: len(piece)])
        elif kind == calls.GATHER:
            self._send_and_receive(
                {root: _bytes_of(_single(source))}, dict(enumerate(_pieces(target, self._size)))
            )
        elif kind == calls.SCATTER:
            self._send_and_receive(
                dict(enumerate(_pieces(source, self._size))), {root: _bytes_of(_single(target))}
            )
        elif kind == calls.ALL_TO_ALL:
            sends = dict(enumerate(_pieces(source, self._size)))
            self._send_and_receive(sends, dict(enumerate(_pieces(target, self._size))))

    def _on_host(self, kind: int, source: Tensor, target: Buffers, reduction: int = 0, **rest: Any) -> None:
        # Small calls mostly wait for the network, and spinning would take the core from Gloo's threads.
        eager = source.nbytes > _SMALL_BYTES
        if eager:
            self._on_host(calls.BARRIER, source.new_empty(0), None)
        collective = Collective(kind, source.dtype, source.numel(), source, target, reduction, **rest)
        if (op := self.local.start(collective, False)) is not None:
            self.local.finish(op, eager=eager)

    def _between_hosts(self, start: Callable[..., dist.Work], opts: Any, *tensors: Any) -> None:
        opts.timeout = _NO_TIMEOUT
        work = start(*tensors, opts)
        while not work.is_completed():
            if self.stopped:
                # Its destructor would wait for this call, and so keep the process from exiting.
                memory.leak(self._leaders)
                raise RuntimeError("the group was closed")
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=POLL_SECONDS))
        work.wait()

    def _swap_with_other_host(self, ours: Tensor, theirs: Tensor) -> None:
        """Two hosts need one round for what takes Gloo's rings several."""
        splits = [len(ours) * (host != self._host) for host in range(2)]
        self._between_hosts(self._leaders.alltoall_base, c10d.AllToAllOptions(), theirs, ours, splits, splits)

    def _swap_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        ours = _bytes_of(torch.tensor(numbers, dtype=torch.int64, device="cpu"))
        return [row.view(torch.int64).tolist() for row in self._all_gather(ours, len(ours))]

    def _all_gather(self, ours: Tensor, longest: int) -> list[Tensor]:
        """Every rank's bytes, padded to `longest`."""
        table = ours.new_zeros(len(self._hosts), max(map(len, self._hosts)), longest)
        block = table[self._host]
        row = block[self._positions[self._rank][1]]
        row[: len(ours)] = ours
        self._on_host(calls.GATHER, row, block)
        if self._leaders and longest and len(self._hosts) == 2:
            self._swap_with_other_host(block.view(-1), table[1 - self._host].view(-1))
        elif self._leaders and longest:
            self._between_hosts(
                self._leaders.allgather, c10d.AllgatherOptions(), [list(table)], [block.clone()]
            )
        self._on_host(calls.BROADCAST, table, table)
        return [table[self._positions[rank]] for rank in range(self._size)]

    def _broadcast(self, data: Tensor, root: int) -> None:
        host, position = self._positions[root]
        if host == self._host:
            self._on_host(calls.BROADCAST, data, data, root=position)
        if self._leaders and len(data):
            opts = c10d.BroadcastOptions()
            opts.rootRank = host
            self._between_hosts(self._leaders.broadcast, opts, [data])
        if host != self._host:
            self._on_host(calls.BROADCAST, data, data)

    def _reduce(self, collective: Collective) -> None:
        kind, dtype, count, source, target, reduction, root, factor, _ = collective
        integer_average = reduction == calls.AVG and not dtype.is_floating_point
        wide = torch.int64 if integer_average else _REDUCED_AS.get(dtype, dtype)
        if dtype == torch.bool:
            reduction = _ON_TRUTH_VALUES.get(reduction, reduction)
        if dtype == torch.uint64 and reduction in (calls.AVG, calls.MIN, calls.MAX):
            raise RuntimeError(f"Gloo has no {calls.REDUCTIONS[reduction]} of uint64; use int64")

        if isinstance(source, Tensor):
            total = source.data.view(-1).to(wide, copy=kind != calls.ALL_REDUCE)
            counts = [count] * self._size
        else:
            total = torch.cat([piece.data.view(-1).to(wide) for piece in source or []])
            counts = [piece.numel() for piece in source or []]
        self._all_reduce(total, reduction, factor)
        if kind == calls.REDUCE_SCATTER:
            total = total.split(counts)[self._rank]
        if kind != calls.REDUCE or root == self._rank:
            output = _single(target).view(-1)
            if output.data_ptr() != total.data_ptr():
                output.copy_(total)

    def _all_reduce(self, total: Tensor, reduction: int, factor: float) -> None:
        average = reduction == calls.AVG
        self._on_host(calls.REDUCE, total, total, calls.SUM if average else reduction, factor=factor)
        if self._leaders and len(total):
            self._reduce_between_hosts(total, reduction if reduction in _COMBINE else calls.SUM)
            if average:
                total.div_(self._size, rounding_mode=None if total.is_floating_point() else "trunc")
        self._on_host(calls.BROADCAST, total, total)

    def _reduce_between_hosts(self, total: Tensor, reduction: int) -> None:
        if len(self._hosts) == 2 and total.nbytes <= _SWAP_BYTES:
            theirs = torch.empty_like(total)
            self._swap_with_other_host(total, theirs)
            _COMBINE[reduction](*((theirs, total) if self._host else (total, theirs)), out=total)
        else:
            opts = c10d.AllreduceOptions()
            opts.reduceOp = getattr(dist.ReduceOp, calls.REDUCTIONS[reduction].upper())
            self._between_hosts(self._leaders.allreduce, opts, [total])

    def _send_and_receive(self, sends: dict[int, Tensor], recvs: dict[int, Tensor]) -> None:
        sends = {rank: data.clone() for rank, data in sends.items()}  # they may overlap what we receive
        if self._rank in sends and self._rank in recvs:
            recvs.pop(self._rank).copy_(sends.pop(self._rank))
        works = [self._flat.recv([data], rank, _TAG) for rank, data in recvs.items() if len(data)]
        works += [self._flat.send([data], rank, _TAG) for rank, data in sends.items() if len(data)]
        for work in works:
            work.wait()
