"""The way that a microbatch takes through the stages, and what each part of it needs."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from oarlock.errors import ConfigError
from oarlock.parallel.blocks import Block
from oarlock.parallel.pipeline.split import Stages
from oarlock.parallel.slots import Slot


class Output(NamedTuple):
    """One of the tensors that a call of a block returned."""

    call: int
    position: int


@dataclass(frozen=True)
class Interior:
    """Whatever a call of a block computed but did not return."""

    call: int


@dataclass(frozen=True)
class Route:
    stages: Stages
    calls: tuple[Block, ...]
    ends: tuple[int, ...]
    """Chunk `c` runs the calls from `ends[c - 1]` up to `ends[c]`, on stage `c % stages.count`."""
    needs: tuple[frozenset[Hashable], ...]
    """For each chunk, the outputs, the parameters and the names of the buffers that it reads."""
    changing: tuple[Slot, ...]
    """The buffers that a forward pass changes."""

    @cached_property
    def onward(self) -> list[frozenset[Hashable]]:
        """For each chunk, what the later ones read."""
        return [frozenset().union(*self.needs[chunk + 1 :]) for chunk in range(len(self.ends))]

    @cached_property
    def borrowers(self) -> dict[Slot, list[int]]:
        count = self.stages.count
        wanted = {
            slot: sorted({chunk % count for chunk, needs in enumerate(self.needs) if slot in needs} - {owner})
            for slot, owner in self.stages.owner.items()
        }
        return {slot: stages for slot, stages in wanted.items() if stages}

    @cached_property
    def worth_hurrying(self) -> list[bool]:
        """For each chunk, whether half its backward pass is shorter than the whole of the one before it."""
        calls = [self.calls[start:end] for start, end in pairwise((0, *self.ends))]
        weights = [{slot for block in blocks for slot in block.weights} for blocks in calls]
        # Parameters outside the blocks are looked up on the first chunk, but multiplied on the last.
        weights[-1].update(slot for slot in self.stages.outer if slot in self.needs[-1])
        costs = [sum(slot.value.numel() for slot in slots) for slots in weights]
        return [False, *(cost < 2 * before for before, cost in pairwise(costs))]

    def last_writer(self, buffer: Slot) -> int:
        chunks = [chunk for chunk, needs in enumerate(self.needs) if buffer.name in needs]
        return (chunks[-1] if chunks else len(self.ends) - 1) % self.stages.count

    def merged(self, other: "Route") -> "Route":
        """A route that serves both, if they call the same blocks; otherwise the other."""
        if self.calls != other.calls:
            return other
        needs = tuple(ours | theirs for ours, theirs in zip(self.needs, other.needs, strict=True))
        changing = {slot.name: slot for slot in self.changing + other.changing}
        return Route(self.stages, self.calls, self.ends, needs, tuple(changing.values()))


def plan_route(
    stages: Stages, calls: list[Block], reads: list[frozenset[Hashable]], changing: list[Slot]
) -> Route:
    """`reads[k]` is what was read after call `k - 1` returned, until call `k` or the whole function did."""
    # A call that goes back to an earlier stage, as in a model that runs twice, begins another lap.
    chunk, chunk_of = 0, []
    for block in calls:
        chunk += (stages.runner.get(block, chunk) - chunk) % stages.count
        chunk_of.append(chunk)
    count = (chunk // stages.count + 1) * stages.count
    chunk_of.append(count - 1)

    needs: list[set[Hashable]] = [set() for _ in range(count)]
    for call, sources in enumerate(reads):
        needs[chunk_of[call]] |= sources
        hidden = [source.call for source in sources if isinstance(source, Interior)]
        if earlier := [other for other in hidden if chunk_of[other] != chunk_of[call]]:
            reader = repr(calls[call].name) if call < len(calls) else "the loss"
            raise ConfigError(
                f"block {calls[min(earlier)].name!r} hands something to {reader} other than by returning "
                "it (an attribute, a hook or a changed argument, as auxiliary losses and shared caches "
                "often do), and a pipeline runs them on different stages; return it from the block, or use "
                "--fsdp or --tp"
            )
    for call, block in enumerate(calls):
        needs[chunk_of[call]].update(block.weights)
    # A branch that this microbatch did not take may need the rest, on any stage.
    unread = set(stages.outer).difference(*needs)
    ends = tuple(sum(each <= chunk for each in chunk_of[:-1]) for chunk in range(count))
    return Route(
        stages, tuple(calls), ends, tuple(frozenset(each | unread) for each in needs), tuple(changing)
    )
