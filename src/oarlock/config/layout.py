"""Which rank does what. Ranks are replica-major: tensor ranks are neighbours, then come the stages."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RankLayout:
    """One rank's place in the job."""

    global_rank: int
    pipeline_stage_id: int
    data_parallel_rank: int
    tensor_parallel_rank: int
    predecessor_global_rank: int | None
    successor_global_rank: int | None
    is_first_stage: bool
    is_last_stage: bool
    pipeline_group_ranks: list[int]
    data_parallel_group_ranks: list[int]
    tensor_parallel_group_ranks: list[int]


@dataclass(frozen=True)
class Axis:
    """Splits the world into groups of `size` ranks that lie `stride` apart."""

    size: int
    stride: int
    world_size: int

    def index(self, rank: int) -> int:
        return rank // self.stride % self.size

    def group(self, rank: int) -> range:
        first = rank - self.index(rank) * self.stride
        return range(first, first + self.size * self.stride, self.stride)

    def groups(self) -> Iterator[range]:
        return (self.group(rank) for rank in range(self.world_size) if self.index(rank) == 0)

    def split(self, inner: int) -> tuple["Axis", "Axis"]:
        """An outer axis across runs of `inner` members, and an inner one within them."""
        outer = Axis(self.size // inner, self.stride * inner, self.world_size)
        return outer, Axis(inner, self.stride, self.world_size)


class Layout:
    """Every rank's place, worked out on demand: `layout[4]`."""

    def __init__(self, replicas: int, stages: int, tensor_size: int) -> None:
        size = replicas * stages * tensor_size
        self.data = Axis(replicas, stages * tensor_size, size)
        self.pipeline = Axis(stages, tensor_size, size)
        self.tensor = Axis(tensor_size, 1, size)

    def __len__(self) -> int:
        return self.data.world_size

    def __iter__(self) -> Iterator[RankLayout]:
        return (self[rank] for rank in range(len(self)))

    def __getitem__(self, rank: int) -> RankLayout:
        rank = range(len(self))[rank]
        return RankLayout(
            **self.position(rank),
            pipeline_group_ranks=list(self.pipeline.group(rank)),
            data_parallel_group_ranks=list(self.data.group(rank)),
            tensor_parallel_group_ranks=list(self.tensor.group(rank)),
        )

    def position(self, rank: int) -> dict[str, Any]:
        """The fields of a `RankLayout` but for its groups, which can be long."""
        stage, stride = self.pipeline.index(rank), self.pipeline.stride
        is_first, is_last = stage == 0, stage == self.pipeline.size - 1
        return {
            "global_rank": rank,
            "pipeline_stage_id": stage,
            "data_parallel_rank": self.data.index(rank),
            "tensor_parallel_rank": self.tensor.index(rank),
            "predecessor_global_rank": None if is_first else rank - stride,
            "successor_global_rank": None if is_last else rank + stride,
            "is_first_stage": is_first,
            "is_last_stage": is_last,
        }
