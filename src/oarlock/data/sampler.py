"""A PyTorch sampler or batch sampler as the global order: what a DataLoader in one process would draw."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Sampler

from oarlock.data import seeding
from oarlock.data.exchange import Peers
from oarlock.data.fingerprint import fingerprint
from oarlock.data.order import Epoch, Order
from oarlock.data.source import Position
from oarlock.errors import CheckpointError, ConfigError
from oarlock.world import tree

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_FIX = (
    "give it a generator with a fixed seed, as in RandomSampler(data, generator=torch.Generator()"
    ".manual_seed(0)), or a set_epoch method"
)


class _Drawn(NamedTuple):
    keys: list[Any]
    stops: list[int] | None
    checksum: int
    generators: list[Any]
    """Their states afterwards."""


class Sampled(Order):
    def __init__(self, sampler: Any, samples: int, seed: int, peers: Peers, *, batched: bool) -> None:
        self._name = "batch_sampler" if batched else "sampler"
        if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
            raise ConfigError(
                f"{self._name} is a {type(sampler).__name__}, which cannot be iterated once for each epoch; "
                "pass a Sampler or a list"
            )
        self._sampler, self._seed, self._peers, self._batched = sampler, seed, peers, batched
        self._parts = list(_nested(sampler))
        for part in self._parts:
            if (replicas := getattr(part, "num_replicas", 1)) != 1:
                raise ConfigError(
                    f"this {type(part).__name__} has num_replicas={replicas}, but Batches takes the order of "
                    "all samples and divides it itself; leave the sampler out, or pass num_replicas=1, rank=0"
                )
        values = (value for part in self._parts for value in getattr(part, "__dict__", {}).values())
        self._generators = [value for value in values if isinstance(value, _GENERATORS)]
        self._initial = self._get_states()
        self.identity = {self._name: type(sampler).__name__, "generators": len(self._generators)}
        self.length: int | None = None
        with suppress(TypeError):  # BatchSampler has __len__ even if its sampler has none.
            self.length = len(sampler) if isinstance(sampler, Sized) else None
        self.size = None if batched else self.length
        self._limit = max(self.length or 0, 100 * samples, 2**20)
        # A sampler may count its epochs, so none is drawn twice. `every_sample` comes back for the first.
        self._drawn: dict[tuple[int, int], _Drawn] = {}

    def epoch(self, epoch: int, position: Position) -> Epoch:
        states = position.get("generators", self._initial)
        drawn = self._drawn.get((epoch, fingerprint(states))) or self._draw(epoch, states)
        checksums = self._peers.gather(drawn.checksum)
        if others := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
            raise ConfigError(
                f"the {self._name} has one order on rank 0 and another on rank {others[0]}; {_FIX}"
            )
        state = {"checksum": drawn.checksum, "generators": states, "next_generators": drawn.generators}
        return Epoch(len(drawn.keys), lambda start, stop: drawn.keys[start:stop], state, drawn.stops)

    def next_epoch(self, end: Position) -> Position:
        return {"generators": end["next_generators"]} if "next_generators" in end else {}

    def position_in(self, state: Mapping[str, Any], *, ended: bool) -> Position:
        if "checksum" not in state:
            return {}
        epoch, states, checksum = state["epoch"], state["generators"], state["checksum"]
        # One that keeps its own count of epochs gets there by going through them all.
        told = self._generators or any(hasattr(part, "set_epoch") for part in self._parts)
        drawn = self._drawn.get((epoch, fingerprint(states)))
        draws = (self._draw(epoch, states) for _ in range(1 if told else epoch + 1))
        if not (
            (drawn and drawn.checksum == checksum) or any(d.checksum == checksum for d in draws) or ended
        ):
            raise CheckpointError(
                f"the data cannot resume in the middle of epoch {epoch}, since the {self._name} now draws "
                f"another order for it; use the same one, and {_FIX}"
            )
        return {name: state[name] for name in ("checksum", "generators", "next_generators")}

    def _draw(self, epoch: int, states: list[Any]) -> _Drawn:
        own = self._get_states()  # The script may use the same generators for something else.
        try:
            with seeding.PrivateRng():
                seeding.seed(seeding.mix("sampler", self._seed, epoch))
                self._set_states(states)
                for part in self._parts:
                    if hasattr(part, "set_epoch"):
                        part.set_epoch(epoch)
                keys = list(islice(self._sampler, self._limit + 1))
                after = self._get_states()
        finally:
            self._set_states(own)
        if len(keys) > self._limit:
            raise ConfigError(
                f"the {self._name} has not ended after {self._limit} draws; let it end, and set epochs="
            )
        stops = None
        if self._batched:
            if not all(isinstance(batch, Sized) for batch in keys):
                raise ConfigError(f"batch_sampler must yield lists of keys, not {keys[0]!r}; use sampler=")
            stops = list(accumulate(filter(None, map(len, keys))))
            keys = [key for batch in keys for key in batch]
        keys = [key.item() if isinstance(key, np.integer) else key for key in keys]
        drawn = _Drawn(keys, stops, fingerprint([keys, stops]), after)
        self._drawn = {key: first for key, first in self._drawn.items() if key[0] == 0}
        self._drawn[epoch, fingerprint(states)] = drawn
        return drawn

    def _get_states(self) -> list[Any]:
        return [_get_state(generator) for generator in self._generators]

    def _set_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            _set_state(generator, state)


def _get_state(generator: Any) -> Any:
    """Without tensors or arrays, which a load has not yet read when it checks the order."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if legacy else generator.bit_generator.state
    return tree.map_leaves(lambda leaf: leaf.tolist() if isinstance(leaf, np.ndarray) else leaf, state)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _nested(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    yield sampler
    for name, value in getattr(sampler, "__dict__", {}).items():
        if isinstance(value, Sampler) or name.endswith("sampler"):
            yield from _nested(value)
