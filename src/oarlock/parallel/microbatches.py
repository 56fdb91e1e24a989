"""Cuts this rank's rows into microbatches, and learns what the other ranks hold."""

import math
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from oarlock.data.rows import count_rows, take_rows
from oarlock.errors import ConfigError
from oarlock.parallel.axes import Axes
from oarlock.parallel.streams import Streams
from oarlock.world.tree import map_tensors

_SAMPLE = 1 << 12


@dataclass
class Microbatch:
    data: Any
    weight: float
    seed: int
    scale: float = 1.0
    """Multiplies the loss, so that the mean of the replicas' gradients is that of the global batch."""

    def copy(self) -> "Microbatch":
        """For a pass that is not the last, since the user's function may change its batch."""
        return Microbatch(map_tensors(torch.clone, self.data), self.weight, self.seed, self.scale)


@dataclass
class Deal:
    """What all ranks know of a global batch."""

    total_weight: float
    anyone_has_rows: bool
    replicas_differ: bool


def cut(batch: Any, count: int, weight: Callable[[Any], Any] | None) -> list[tuple[Any, float]]:
    """The microbatches that count, with their weights. The mean loss of any other would be NaN."""
    rows = count_rows(batch)
    count = min(count, rows)
    edges = [index * (rows // count) + min(index, rows % count) for index in range(count + 1)] if rows else []
    if count > 1:
        map_tensors(partial(_warn_unless_rows, rows), batch)
    parts = []
    for start, stop in pairwise(edges):
        part = batch if count == 1 else take_rows(batch, start, stop)
        terms = stop - start if weight is None else _checked(weight(part))
        if terms:
            parts.append((part, float(terms)))
    return parts


def compare(batch: Any, weight: float, axes: Axes, streams: Streams, *, closely: bool) -> Deal:
    """One exchange among all ranks. `batch` is None on a rank that has run out. It also sets the seed.

    The batches themselves are compared if a replica has several ranks, or `closely`.
    """
    world = axes.world
    if world.size == 1:
        return Deal(weight, batch is not None, replicas_differ=False)
    table = [0.0] * (2 * world.size + 1)
    table[world.index] = weight
    if batch is not None:
        table[world.size + world.index] = 1 + (_checksum(batch) if closely or axes.replica_size > 1 else 0)
    table[-1] = torch.initial_seed() % 2**52 if world.index == 0 else 0
    *table, seed = world.sum(table)
    streams.seed = int(seed)
    weights, checksums = table[: world.size], table[world.size :]
    for rank in range(world.size):
        first = rank - rank % axes.replica_size
        if (weights[rank], checksums[rank]) != (weights[first], checksums[first]):
            raise ConfigError(
                f"ranks {first} and {rank} hold parts of one replica, but were given different batches; use "
                "oarlock.Batches, or choose and augment rows by world.layout.data_parallel_rank alone"
            )
    return Deal(sum(weights[:: axes.replica_size]), any(checksums), len(set(checksums)) > 1)


def _warn_unless_rows(rows: int, tensor: torch.Tensor) -> None:
    if tensor.ndim and tensor.shape[0] not in (1, rows):
        warnings.warn(
            "a tensor in the batch has not one row for each sample, so every microbatch gets all of it; if "
            "it does belong to the samples, stack it along the first axis, or use microbatches = 1",
            stacklevel=1,
        )


def _checked(weight: Any) -> float:
    try:
        value = float(weight)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ConfigError(f"weight returned {weight!r}; it must return how many terms the mean loss has")
    return value


def _checksum(batch: Any) -> int:
    """Of the shapes and a sample of the values."""
    checksum = 0

    def add(tensor: torch.Tensor) -> None:
        nonlocal checksum
        checksum = zlib.crc32(repr(tensor.shape).encode(), checksum)
        if tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
            sample = tensor.detach().reshape(-1)[:: (tensor.numel() // _SAMPLE) | 1]
            values = (sample.float() if sample.is_floating_point() else sample).numpy(force=True)
            checksum = zlib.crc32(values.tobytes(), checksum)

    map_tensors(add, batch)
    return checksum
