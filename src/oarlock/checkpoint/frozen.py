"""The parameters that `save(trainable_only=True)` leaves out, and checksums by which `load` knows them.

A checksum is a weighted sum of the elements, so the sums of any layout's shards add up to it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from oarlock.checkpoint.format import Manifest
from oarlock.checkpoint.objects import entries_of
from oarlock.checkpoint.ranks import Ranks
from oarlock.checkpoint.shards import local_part, shard_of
from oarlock.checkpoint.state import Entry, ModelEntry
from oarlock.checkpoint.values import is_frozen

_PIECE_ELEMENTS = 1 << 18

_Sum = tuple[tuple[int, ...], tuple[int, ...], int]
"""A tensor's shape, a shard's offsets, and that shard's sum."""


def parameters_of(objects: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Those that need no gradient, unless an optimizer has state for them: those were trained once."""
    optimizers = [target for target in objects if isinstance(target, torch.optim.Optimizer)]
    trained = {id(parameter) for o in optimizers for parameter, state in o.state.items() if state}
    return {
        name: tensor
        for name, tensor in _tensors(entries_of(objects)[0])
        if isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad and id(tensor) not in trained
    }


def names_in(manifest: Manifest) -> set[str]:
    models = {name: stored for name, stored in manifest.objects.items() if name.split()[0] == "model"}
    return {
        f"{name}/{key}"
        for name, stored in models.items()
        for state in stored.states
        for key, node in state["items"]
        if is_frozen(node)
    }


def tensors_named(names: set[str], entries: Sequence[Entry]) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in _tensors(entries) if name in names}


def checksums(ranks: Ranks, tensors: Callable[[], dict[str, torch.Tensor]]) -> dict[str, str]:
    """Every rank calls it, each with the tensors of which it holds a part."""
    return ranks.agree(lambda: {name: _sum(tensor) for name, tensor in tensors().items()}, _add_up)


def _tensors(entries: Sequence[Entry]) -> Iterator[tuple[str, Any]]:
    for model in (entry for entry in entries if isinstance(entry, ModelEntry)):
        yield from ((f"{model.name}/{key}", value) for key, value in model.state.tensors.items())


def _add_up(of_ranks: list[dict[str, _Sum]]) -> dict[str, str]:
    distinct: dict[str, set[_Sum]] = defaultdict(set)  # Replicas count once.
    for sums in of_ranks:
        for name, part in sums.items():
            distinct[name].add(part)
    totals = {
        name: [*min(parts)[0], sum(part[2] for part in parts) % 2**64] for name, parts in distinct.items()
    }
    return {name: hashlib.sha256(repr(total).encode()).hexdigest()[:16] for name, total in totals.items()}


@torch.no_grad()
def _sum(tensor: torch.Tensor) -> _Sum:
    shard, total = shard_of(tensor), 0
    if shard is None or not tensor.numel():
        return tuple(tensor.shape), (), 0
    local = torch.atleast_1d(local_part(tensor))
    local = torch.view_as_real(local) if local.is_complex() else local
    offsets = [*shard.offsets, 0, 0][: local.ndim]
    for piece in local.split(max(1, _PIECE_ELEMENTS // local[0].numel())):
        # By way of float32, so that a base that was only widened is still the same.
        bits = (piece.float().view(torch.int32) if piece.is_floating_point() else piece).long()
        for axis in reversed(range(piece.ndim)):
            bits = (bits * _weights(axis, offsets[axis], piece.shape[axis]).to(bits.device)).sum(-1)
        total += int(bits)
        offsets[0] += len(piece)
    return tuple(tensor.shape), shard.offsets, total


def _weights(axis: int, start: int, count: int) -> torch.Tensor:
    """Odd numbers, from SplitMix64's finalizer."""
    z = np.arange(start, start + count, dtype=np.uint64) + np.uint64(axis + 1 << 48)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((z ^ z >> 31 | 1).view(np.int64))
