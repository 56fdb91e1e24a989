"""The order of an indexed data set: a permutation, or draws by weight, and either grouped by length.

Checkpoints point into these orders, so they are fixed for good. They use only RandomState, whose results
NumPy has frozen.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.data.fingerprint import fingerprint
from oarlock.data.seeding import mix
from oarlock.data.source import Position
from oarlock.errors import ConfigError

LARGEST_TABLE = 2**26
_BLOCK = 4096
_FEISTEL_ROUNDS = 6
_BATCHES_IN_A_POOL = 100

Take = Callable[[int, int], list[Any]]
"""The keys from one place in an epoch up to another."""


class Epoch(NamedTuple):
    size: int
    take: Take
    state: Position
    """What a position needs besides its count of samples."""
    stops: Sequence[int] | None = None
    """Where the batches end, if not after every `batch_size` samples."""


class Order:
    identity: dict[str, Any]
    size: int | None

    def epoch(self, epoch: int, position: Position) -> Epoch:
        raise NotImplementedError

    def next_epoch(self, end: Position) -> Position:
        return {}

    def position_in(self, state: Mapping[str, Any], *, ended: bool) -> Position:
        return {}


class Permutation(Order):
    size: int

    def __init__(self, size: int, shuffle: bool, seed: int) -> None:
        self.identity, self.size = {}, size
        self._shuffle, self._seed = shuffle, seed

    def epoch(self, epoch: int, position: Position) -> Epoch:
        size, state = self.size, self.next_epoch(position)
        if not self._shuffle:
            return Epoch(size, lambda start, stop: list(range(start, stop)), state)
        shuffler = np.random.RandomState(mix("order", self._seed, epoch))
        if size <= LARGEST_TABLE or state:
            table = np.arange(size, dtype=np.min_scalar_type(size))
            shuffler.shuffle(table)
            return Epoch(size, lambda start, stop: table[start:stop].tolist(), state)
        keys = shuffler.randint(2**64, size=_FEISTEL_ROUNDS, dtype=np.uint64)

        def block(start: int, stop: int) -> NDArray[Any]:
            return _permute(np.arange(start, stop, dtype=np.uint64), size, keys)

        return Epoch(size, _in_blocks(block, _BLOCK, size), state)

    def next_epoch(self, end: Position) -> Position:
        return {"table": True} if end.get("table") else {}

    def position_in(self, state: Mapping[str, Any], *, ended: bool) -> Position:
        # Version 0.1, whose states have no "order", shuffled a table of any size.
        table = state.get("table", "order" not in state and self.size > LARGEST_TABLE)
        return {"table": True} if table else {}


def _permute(places: NDArray[np.uint64], size: int, keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A Feistel network permutes a power of four. What lands beyond `size` goes through it again."""
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = np.uint64(2 ** int(half) - 1)
    pending = np.arange(len(places))
    while len(pending):
        left, right = places[pending] >> half, places[pending] & mask
        for key in keys:
            # SplitMix64's finalizer.
            mixed = right + key
            mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ ((mixed ^ mixed >> np.uint64(31)) & mask)
        places[pending] = left << half | right
        pending = pending[places[pending] >= size]
    return places


class Weighted(Order):
    """As many draws as there are samples, with replacement."""

    size: int

    def __init__(self, size: int, weights: Any, seed: int) -> None:
        numbers = _one_for_each("weights", weights, size)
        if not numbers.any():
            raise ConfigError("all weights are zero; at least one sample must have a chance")
        self.identity, self.size = {"weights": f"#{fingerprint(numbers):08x}"}, size
        self._edges = np.cumsum(numbers / numbers.max())
        self._edges /= self._edges[-1]
        self._seed = seed

    def epoch(self, epoch: int, position: Position) -> Epoch:
        def block(start: int, stop: int) -> NDArray[Any]:
            draws = np.random.RandomState([mix("weights", self._seed, epoch), start // _BLOCK])
            return np.searchsorted(self._edges, draws.random_sample(stop - start), side="right")

        return Epoch(self.size, _in_blocks(block, _BLOCK, self.size), {})


class ByLength(Order):
    """Sorts each pool of another order's batches by length, and shuffles the batches that this makes."""

    def __init__(self, inner: Order, size: int, lengths: Any, batch_size: int, seed: int | None) -> None:
        self._lengths = _one_for_each("lengths", lengths, size)
        self._inner, self._batch_size, self._seed = inner, batch_size, seed
        self.size = inner.size
        self.identity = {
            **inner.identity,
            "lengths": f"#{fingerprint(self._lengths):08x}",
            "batch_size": batch_size,
        }

    def epoch(self, epoch: int, position: Position) -> Epoch:
        inner = self._inner.epoch(epoch, position)

        def pool(start: int, stop: int) -> NDArray[Any]:
            keys = np.array(inner.take(start, stop))
            # What fills no batch is set aside first, or drop_last would always drop the shortest.
            keys, rest = np.split(keys, [len(keys) - len(keys) % self._batch_size])
            batches = keys[np.argsort(-self._lengths[keys], kind="stable")].reshape(-1, self._batch_size)
            if self._seed is not None:
                np.random.RandomState(mix("lengths", self._seed, epoch, start)).shuffle(batches)
            return np.concatenate([batches.ravel(), rest])

        return inner._replace(take=_in_blocks(pool, _BATCHES_IN_A_POOL * self._batch_size, inner.size))

    def next_epoch(self, end: Position) -> Position:
        return self._inner.next_epoch(end)

    def position_in(self, state: Mapping[str, Any], *, ended: bool) -> Position:
        return self._inner.position_in(state, ended=ended)


def _in_blocks(make: Callable[[int, int], NDArray[Any]], length: int, size: int) -> Take:
    """Makes only the blocks that are taken from, so that any place in an epoch is as quick to reach."""
    block = lru_cache(maxsize=1)(lambda start: make(start, min(start + length, size)))

    def take(start: int, stop: int) -> list[Any]:
        keys = []
        for first in range(start - start % length, stop, length):
            keys += block(first)[max(start - first, 0) : stop - first].tolist()
        return keys

    return take


def _one_for_each(name: str, values: Any, size: int) -> NDArray[np.float64]:
    wanted = f"{name} must have one number for each of the {size} samples"
    try:
        numbers = np.array(values.tolist() if isinstance(values, torch.Tensor) else values, np.float64)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{wanted}, and this {type(values).__name__} does not: {error}") from None
    if numbers.shape != (size,):
        raise ConfigError(f"{wanted}, but its shape is {numbers.shape}")
    if len(bad := np.flatnonzero(~np.isfinite(numbers) | (numbers < 0))):
        raise ConfigError(f"{name}[{bad[0]}] is {numbers[bad[0]]}; each must be finite and not negative")
    return numbers
