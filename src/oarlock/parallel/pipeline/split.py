"""Gives each block and each parameter to one stage."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.errors import ConfigError
from oarlock.parallel.blocks import Block
from oarlock.parallel.slots import Slot, like, local


@dataclass
class Stages:
    module: nn.Module
    blocks: list[Block]
    count: int
    runner: dict[Block, int]
    """Blocks without parameters are missing: they run wherever the block before them did."""
    owner: dict[Slot, int]
    """The stage that stores and updates a parameter. Others borrow it if they need it."""
    outer: list[Slot] = field(init=False)
    """The parameters of no block."""

    def __post_init__(self) -> None:
        inner = {slot for block in self.blocks for slot in block.weights}
        self.outer = [slot for slot in self.owner if slot not in inner]

    def keep_only(self, stage: int, device: torch.device) -> list[Slot]:
        """Drops the other stages' parameters, and returns this one's."""
        dropped = [slot for slot, owner in self.owner.items() if owner != stage]
        for slot in dropped:
            slot.value = stand_in(slot.value, device)
        foreign = [name for block, runner in self.runner.items() if runner != stage for name in block.names]
        self.module.register_state_dict_post_hook(partial(_hide, dropped, foreign))
        return [slot for slot, owner in self.owner.items() if owner == stage]


def stand_in(parameter: Tensor, device: torch.device) -> nn.Parameter:
    """Takes no memory, lets the model's code run, and turns whatever really depends on it into NaN."""
    part = local(parameter)
    value = math.nan if part.is_floating_point() or part.is_complex() else 0
    hollow = torch.full((), value, dtype=part.dtype, device=device).expand(part.shape)
    return nn.Parameter(like(parameter, hollow), requires_grad=False)


def split(module: nn.Module, blocks: list[Block], weights: list[Slot], stages: int, laps: int) -> Stages:
    weighted = [block for block in blocks if block.weights]
    if len(weighted) < stages * laps:
        asked = f"{stages} stages" + f" x {laps} virtual stages" * (laps > 1)
        raise ConfigError(
            f"a pipeline of {asked} needs at least {stages * laps} blocks with parameters, and "
            f"{type(module).__name__} has {len(weighted)}; use fewer stages, or name the blocks with blocks="
        )
    sizes = [sum(slot.value.numel() for slot in block.weights) for block in weighted]
    chunks = balance(sizes, stages * laps)
    runner = {block: chunk % stages for block, chunk in zip(weighted, chunks, strict=True)}
    first_user = {slot: runner[block] for block in reversed(weighted) for slot in block.weights}
    # Other parameters are most likely needed just before the next block that was declared, or at the end.
    owner, stage = {}, stages - 1
    for slot in reversed(weights):
        stage = owner[slot] = first_user.get(slot, stage)
    return Stages(module, blocks, stages, runner, {slot: owner[slot] for slot in weights})


def balance(sizes: list[int], count: int) -> list[int]:
    """The chunk of each item, for `count` contiguous chunks of which the largest is as small as can be."""
    sums = [0, *accumulate(sizes)]

    def fewest(start: int, limit: int) -> int:
        chunks = 0
        while start < len(sizes):
            start, chunks = bisect_left(sums, sums[start] + limit + 1) - 1, chunks + 1
        return chunks

    limits = range(max(sizes), sums[-1] + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: fewest(0, limit) <= count)]
    chunks: list[int] = []
    for left in range(count, 0, -1):
        start = len(chunks)
        possible = [
            end
            for end in range(start + 1, len(sizes) - left + 2)
            if sums[end] - sums[start] <= limit and fewest(end, limit) < left
        ]
        # On a tie the earlier chunk takes more, since the last one also computes the loss.
        even = (sums[-1] - sums[start]) / left
        _, negated_end = min((abs(sums[end] - sums[start] - even), -end) for end in possible)
        chunks += [count - left] * (-negated_end - start)
    return chunks


def _hide(
    dropped: list[Slot], foreign: list[str], _: nn.Module, state: dict[str, Any], prefix: str, *__: Any
) -> None:
    """Whoever saves one stage's state dict must not take stand-ins for weights."""
    for slot in dropped:
        absent = torch.empty(slot.value.shape, dtype=slot.value.dtype, device="meta")
        state.update({prefix + name: absent for name in slot.names if prefix + name in state})
    blocks = tuple(f"{prefix}{name}." for name in foreign)
    for key in state:
        if key.endswith("._extra_state") and key.startswith(blocks):
            state[key] = torch.empty((), device="meta")
