"""Data that can only be read from its start: shards and a function that reads one, or any iterable."""

import copy
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from inspect import isfunction
from itertools import chain, islice
from typing import Any

from oarlock.data.fingerprint import fingerprint
from oarlock.data.source import whole_number
from oarlock.errors import ConfigError

_NAMES = reprlib.Repr()
_NAMES.maxstring = _NAMES.maxother = 1000

Opened = tuple[Iterator[Any], Callable[[], Any] | None]
"""A shard's samples, and its `state_dict` if it has one."""


class Stream:
    """A source for `Batches`: the samples that `read(shard)` yields, for each of `shards`.

    `read` may filter and pack. It must yield the same samples whenever it is given the same shard. `lanes`
    shards are open at a time, each on one replica, and give samples in turn. `buffer_size` samples, over all
    lanes, are shuffled at a time.
    """

    def __init__(
        self,
        shards: Iterable[Any],
        read: Callable[[Any], Iterable[Any]],
        *,
        lanes: int = 16,
        buffer_size: int = 1024,
    ) -> None:
        if isinstance(shards, str | bytes | os.PathLike | Set | Mapping) or not isinstance(shards, Iterable):
            raise ConfigError(
                f"Stream needs a list of shards in a fixed order, such as sorted(folder.glob('*.txt')), not "
                f"the {type(shards).__name__} {reprlib.repr(shards)}"
            )
        if not callable(read):
            raise ConfigError(f"Stream needs a function that yields a shard's samples, not {read!r}")
        self._shards = shards if isinstance(shards, range) else list(shards)
        self._read = read
        if not self._shards:
            raise ConfigError("the Stream has no shards; check the folder or the pattern that lists them")
        self._lanes = min(whole_number("Stream", "lanes", lanes, least=1), len(self._shards))
        self._buffer_size = whole_number("Stream", "buffer_size", buffer_size, least=1)

    def __repr__(self) -> str:
        return f"Stream({reprlib.repr(self._shards)}, {self._read!r})"


class Shards:
    """How lanes see a `Stream`."""

    shared = False
    """Whether every replica reads all of it."""
    may_have_state = False

    def __init__(self, stream: Stream) -> None:
        self.dataset: Any = stream
        self.count, self.lanes, self.buffer_size = len(stream._shards), stream._lanes, stream._buffer_size
        self._shards, self._read = stream._shards, stream._read

    def identity(self) -> dict[str, Any]:
        return {
            "the list of shards": f"#{self._fingerprint():08x} ({self.count} shards)",
            "lanes": self.lanes,
            "buffer_size": self.buffer_size,
        }

    def name(self, index: int) -> str:
        shard = self._shards[index]
        return f"shard {_NAMES.repr(os.fspath(shard) if isinstance(shard, os.PathLike) else shard)}"

    def begin_pass(self) -> None:
        """Called in the rank's own process, before any lane opens."""

    def open(self, index: int, epoch: int, state: Any, *, midway: bool) -> Opened:
        """`state` is from `midway` through the shard, or else from where the last epoch ended, if any."""
        return iter(self._read(self._shards[index])), None

    def _fingerprint(self) -> int:
        return fingerprint(self._shards, objects=True)


class WholeIterable(Shards):
    """Any iterable, as the only shard of a stream."""

    shared = may_have_state = True

    def __init__(self, dataset: Iterable[Any]) -> None:
        super().__init__(Stream([dataset], iter))
        self.dataset = dataset
        self._initial = copy.deepcopy(dataset.state_dict()) if _is_stateful(dataset) else None  # type: ignore[attr-defined]
        self._opened = False
        self._passes = 0
        # An iterator of the user's own may well start again in its __iter__.
        self.single_use = isinstance(dataset, Iterator) and not isfunction(type(dataset).__iter__)

    def identity(self) -> dict[str, Any]:
        return {"source": "iterable"}

    def name(self, index: int) -> str:
        return f"the {type(self.dataset).__name__}"

    def begin_pass(self) -> None:
        self._passes += 1
        if self.single_use and self._passes > 1:
            raise self.used_up()

    def used_up(self) -> ConfigError:
        return ConfigError(
            f"{self.name(0)} given to Batches can be read only once, and would have to start again; pass an "
            "object whose __iter__ makes a new one, or a Stream"
        )

    def open(self, index: int, epoch: int, state: Any, *, midway: bool) -> Opened:
        opened, self._opened = self._opened, True
        if midway:
            return self._iterate(epoch, midway=state)
        if state is None or self._initial is None:
            return self._iterate(epoch, start=self._initial if opened else None)
        # Some data sets go on to their next epoch from where the last one ended, and some stay at the end.
        samples, state_dict = self._iterate(epoch, start=state)
        if first := list(islice(samples, 1)):
            return chain(first, samples), state_dict
        return self._iterate(epoch, start=self._initial)

    def _iterate(self, epoch: int, start: Any = None, midway: Any = None) -> Opened:
        dataset = self.dataset
        # A state from the start has the wrong epoch in it, and set_epoch may rewind one from midway.
        if start is not None:
            dataset.load_state_dict(copy.deepcopy(start))
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        stateful = dataset if _is_stateful(dataset) else iter(dataset)
        if not _is_stateful(stateful):
            return stateful, None
        if midway is not None:
            stateful.load_state_dict(copy.deepcopy(midway))
        return iter(dataset) if stateful is dataset else stateful, stateful.state_dict


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
