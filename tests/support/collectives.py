"""Runs any collective on seeded inputs, and compares it with plain tensor arithmetic."""

import functools
import warnings
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist

from oarlock.shm import segment

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64]
COMBINE = {
    "sum": torch.add,
    "avg": torch.add,
    "premul_sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}

all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def reductions_for(dtype):
    if dtype.is_complex:
        return ["sum", "avg"]
    if dtype == torch.bool:
        return [name for name in COMBINE if name not in ("avg", "premul_sum")]
    return [name for name in COMBINE if not (dtype.is_floating_point and name.startswith("b"))]


def premul_sum(factor):
    return torch._C._distributed_c10d._make_nccl_premul_sum(factor)


def group_on_hosts(hosts, **options):
    """A group of all ranks that take themselves to be on `hosts[rank]`."""
    with mock.patch.object(segment, "host_id", lambda: str(hosts[dist.get_rank()])):
        return dist.new_group(**options)


@dataclass
class Case:
    collective: str
    dtype: torch.dtype = torch.float32
    count: int = 5
    reduction: str = "sum"
    root: int = 0
    strided: bool = False
    async_op: bool = False
    seed: int = 0
    whole_numbers: bool = False
    """Makes sums exact in any order."""


class Run:
    """One case on one rank. Each method starts a collective, and returns (got, expected) pairs."""

    def __init__(self, case, group):
        self.case, self.rank, self.size = case, dist.get_rank(group), dist.get_world_size(group)
        self.ranks, self.root = range(self.size), case.root % self.size
        self.options = {"group": group, "async_op": case.async_op}
        self.work = None
        if case.reduction == "premul_sum":
            self.op = premul_sum(self.rank + 2.0)
        else:
            self.op = getattr(dist.ReduceOp, case.reduction.upper())

    def data(self, rank, part=0, count=None):
        case = self.case
        count = case.count if count is None else count
        generator = torch.Generator().manual_seed(case.seed * 10_007 + rank * 101 + part)
        if case.dtype == torch.bool:
            values = torch.randint(2, (count,), generator=generator)
        elif case.whole_numbers:
            values = torch.randint(-3, 4, (count,), generator=generator)
        elif case.dtype in INTEGERS:
            values = torch.randint(-128, 128, (count,), generator=generator)
        else:
            values = torch.randn(
                count, generator=generator, dtype=torch.promote_types(case.dtype, torch.float32)
            )
        return values.to(case.dtype)

    def lay_out(self, values):
        if not self.case.strided:
            return values.clone()
        return values.new_zeros(len(values), 2)[:, 1].copy_(values)

    def ours(self, part=0, count=None):
        return self.lay_out(self.data(self.rank, part, count))

    def blank(self, count=None):
        return self.lay_out(torch.ones(self.case.count if count is None else count, dtype=self.case.dtype))

    def reduced(self, part=0, count=None):
        """In rank order, with half types in float32."""
        dtype, reduction = self.case.dtype, self.case.reduction
        terms = [self.data(rank, part, count) for rank in self.ranks]
        if dtype.is_complex:
            terms = [torch.view_as_real(term) for term in terms]
        elif dtype != torch.bool:
            wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
            terms = [term.to(wide) for term in terms]
        if reduction == "premul_sum":
            terms = [term * (rank + 2) for rank, term in enumerate(terms)]
        total = functools.reduce(COMBINE[reduction], terms)
        if reduction == "avg":
            total = total.div(self.size, rounding_mode="trunc" if dtype in INTEGERS else None)
        return torch.view_as_complex(total) if dtype.is_complex else total.to(dtype)

    def uneven(self, sender, receiver=0):
        return self.case.count * ((sender * 2 + receiver) % 3) // 2

    def call(self, function, *args, **keywords):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            self.work = function(*args, **keywords, **self.options)

    def all_reduce(self):
        tensor = self.ours()
        self.call(dist.all_reduce, tensor, self.op)
        return [(tensor, self.reduced())]

    def all_reduce_coalesced(self):
        tensors = [self.ours(0), self.ours(1, 3)]
        self.call(dist.all_reduce_coalesced, tensors, self.op)
        return zip(tensors, [self.reduced(0), self.reduced(1, 3)], strict=True)

    def reduce(self):
        tensor = self.ours()
        self.call(dist.reduce, tensor, op=self.op, group_dst=self.root)
        return [(tensor, self.reduced() if self.rank == self.root else self.data(self.rank))]

    def reduce_scatter(self):
        output = self.blank()
        self.call(dist.reduce_scatter, output, [self.ours(rank) for rank in self.ranks], self.op)
        return [(output, self.reduced(self.rank))]

    def reduce_scatter_uneven(self):
        output = self.blank(self.uneven(self.rank))
        self.call(
            dist.reduce_scatter, output, [self.ours(rank, self.uneven(rank)) for rank in self.ranks], self.op
        )
        return [(output, self.reduced(self.rank, len(output)))]

    def reduce_scatter_single(self):
        output = self.blank()
        source = self.lay_out(torch.cat([self.ours(rank) for rank in self.ranks]))
        self.call(reduce_scatter_single, output, source, self.op)
        return [(output, self.reduced(self.rank))]

    def broadcast(self):
        tensor = self.ours()
        self.call(dist.broadcast, tensor, group_src=self.root)
        return [(tensor, self.data(self.root))]

    def all_gather(self):
        outputs = [self.blank() for _ in self.ranks]
        self.call(dist.all_gather, outputs, self.ours())
        return zip(outputs, map(self.data, self.ranks), strict=True)

    def all_gather_uneven(self):
        outputs = [self.blank(self.uneven(rank)) for rank in self.ranks]
        self.call(dist.all_gather, outputs, self.ours(0, self.uneven(self.rank)))
        return [(output, self.data(rank, 0, len(output))) for rank, output in enumerate(outputs)]

    def all_gather_in_place(self):
        output = self.blank(self.case.count * self.size)
        self.call(all_gather_single, output, output.tensor_split(self.size)[self.rank].copy_(self.ours()))
        return [(output, torch.cat([self.data(rank) for rank in self.ranks]))]

    def all_gather_coalesced(self):
        outputs = [[self.blank(), self.blank(3)] for _ in self.ranks]
        self.call(dist.all_gather_coalesced, outputs, [self.ours(0), self.ours(1, 3)])
        return [
            (output, self.data(rank, part, len(output)))
            for rank in self.ranks
            for part, output in enumerate(outputs[rank])
        ]

    def gather(self):
        outputs = [self.blank() for _ in self.ranks if self.rank == self.root]
        self.call(dist.gather, self.ours(), outputs, group_dst=self.root)
        return [(output, self.data(rank)) for rank, output in enumerate(outputs)]

    def scatter(self):
        output = self.blank()
        sources = [self.ours(rank) for rank in self.ranks if self.rank == self.root]
        self.call(dist.scatter, output, sources, group_src=self.root)
        return [(output, self.data(self.root, self.rank))]

    def all_to_all(self):
        outputs = [self.blank(self.uneven(rank, self.rank)) for rank in self.ranks]
        self.call(
            dist.all_to_all, outputs, [self.ours(rank, self.uneven(self.rank, rank)) for rank in self.ranks]
        )
        return [(output, self.data(rank, self.rank, len(output))) for rank, output in enumerate(outputs)]

    def all_to_all_in_place(self):
        tensor = self.lay_out(torch.cat([self.ours(rank) for rank in self.ranks]))
        self.call(dist.all_to_all_single, tensor, tensor)
        return [(tensor, torch.cat([self.data(rank, self.rank) for rank in self.ranks]))]

    def all_to_all_single(self):
        sends = [self.uneven(self.rank, rank) for rank in self.ranks]
        expects = [self.uneven(rank, self.rank) for rank in self.ranks]
        source = self.lay_out(torch.cat([self.ours(rank, sends[rank]) for rank in self.ranks]))
        output = self.blank(sum(expects))
        self.call(dist.all_to_all_single, output, source, expects, sends)
        return [(output, torch.cat([self.data(rank, self.rank, expects[rank]) for rank in self.ranks]))]


REDUCING = [name for name in vars(Run) if name.startswith(("all_reduce", "reduce")) and name != "reduced"]
MOVING = [
    name for name in vars(Run) if name.startswith(("broadcast", "all_gather", "gather", "scatter", "all_to"))
]


def start(case, group=None):
    """Starts the case, and returns what waits for it and checks it."""
    run = Run(case, group)
    pairs = list(getattr(run, case.collective)())

    def finish():
        if case.async_op:
            run.work.wait()
        for got, expected in pairs:
            assert torch.equal(got, expected), f"{case}: got {got}, expected {expected}"

    return finish


def check(case, group=None):
    start(case, group)()
