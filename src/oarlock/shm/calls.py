"""The numbers that the C core knows operations by, and how a call reads to a person."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

# Plain ints, since they are passed on every call.
BARRIER, ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, GATHER, SCATTER, REDUCE_SCATTER, ALL_TO_ALL = range(9)
SEND, RECV = 9, 10
KINDS = (
    *("barrier", "all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter"),
    *("reduce_scatter", "all_to_all", "send", "recv"),
)
ELSEWHERE = 0x80
"""Added to a kind whose call is compared in shared memory, while its data goes another way."""
REFUSED = ELSEWHERE | 0x40
"""Added to a kind whose arguments this rank has refused. It keeps the ranks in step."""

NO_REDUCTION, SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR, PREMUL_SUM = range(10)
REDUCTIONS = ("", "sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")

DTYPES = (
    *("float16", "bfloat16", "float32", "float64"),
    *("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "bool"),
    # The core only moves these.
    *("complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)

PENDING, DONE, MISMATCHED, FAILED = range(4)
UNEVEN = -1
ANY_RANK = -1
MAX_RANKS = 64


class State(IntEnum):
    """Why a rank has stopped taking part in a group."""

    OPEN = 0
    CLOSED = 1
    MISMATCH = 2
    PEER_LEFT = 3
    TIMED_OUT = 4
    INTERRUPTED = 5
    OUT_OF_MEMORY = 6


def dtype_code(name: str, item_bytes: int) -> int:
    return DTYPES.index(name) | item_bytes << 8


class Call(NamedTuple):
    """What ranks must agree on."""

    kind: int
    dtype: int
    reduction: int
    root: int
    """A message's tag."""
    elements: int
    """In one rank's piece, or UNEVEN."""
    parts: int
    """How many more collectives the same coalesced call makes."""

    def describe(self, members: Sequence[int], peer: int = ANY_RANK) -> str:
        """Such as "all_reduce(4 x float32, sum)". `members` gives each group rank's global rank."""
        name = KINDS[self.kind & ~REFUSED]
        if self.kind == BARRIER:
            return "barrier()"
        if self.kind & REFUSED == REFUSED:
            return f"{name}(arguments that it refused)"
        if self.kind & ELSEWHERE:
            return f"{name}(a sparse or accelerator tensor)"
        details = [f"{'pieces of' if self.elements == UNEVEN else f'{self.elements} x'} {DTYPES[self.dtype]}"]
        if self.reduction:
            details.append(REDUCTIONS[self.reduction])
        if self.kind in (BROADCAST, SCATTER, REDUCE, GATHER):
            details.append(f"root {members[self.root]}")
        if self.kind in (SEND, RECV):
            other = "any rank" if peer == ANY_RANK else f"rank {members[peer]}"
            details.append(f"{'to' if self.kind == SEND else 'from'} {other}")
            details += [f"tag {self.root}"] if self.root else []
        if self.parts:
            details.append(f"coalesced with {self.parts} more")
        return f"{name}({', '.join(details)})"
