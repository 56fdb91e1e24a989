"""Reads and collates one rank's rows of a batch, in a loader's worker or in the rank itself.

A data set that augments draws from the global random streams. Each sample gets streams of its own, seeded by
its place in the epoch. So every stage of a pipeline sees the same rows, a resumed run sees what an
undisturbed one would, the layout and the number of workers do not matter, and the training's streams stay as
they were.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from oarlock.data.rows import take_rows


class Share(NamedTuple):
    """One rank's part of a global batch."""

    indices: list[int]
    seed: int
    """Of the first sample. Those of the others count up from it."""
    empty: bool
    """The rank has no rows. `indices` names one sample, which only lends its structure."""


class _Stream(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    equal: Callable[[Any, Any], bool]


_STREAMS = (
    # Not torch.manual_seed, which is slow and reseeds the accelerators too.
    _Stream(torch.default_generator.manual_seed, torch.get_rng_state, torch.set_rng_state, torch.equal),
    _Stream(random.seed, random.getstate, random.setstate, lambda a, b: bool(a == b)),
    # The offset keeps NumPy's Mersenne Twister from repeating torch's.
    _Stream(
        lambda seed: np.random.seed((seed + 2**31) % 2**32),
        np.random.get_state,
        np.random.set_state,
        lambda a, b: bool(a[2:] == b[2:] and np.array_equal(a[1], b[1])),
    ),
)


class Loader:
    """A DataLoader, with its workers, that is told at each epoch which shares to read."""

    def __init__(self, dataset: Any, workers_seed: int, **options: Any) -> None:
        reader = _Reader(
            dataset, options.pop("collate_fn", None) or default_collate, options.pop("worker_init_fn", None)
        )
        self._sampler = _Sampler()
        self._loader = DataLoader(
            reader,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            worker_init_fn=reader.start_worker,
            # Without one of its own, a loader draws from the global stream whenever an epoch starts.
            generator=torch.Generator().manual_seed(workers_seed),
            **options,
        )

    def read(self, shares: Iterator[Share]) -> Iterator[Any]:
        self._sampler.shares = shares
        return iter(self._loader)


class _Sampler:
    shares: Iterator[Share]

    def __iter__(self) -> Iterator[Share]:
        return self.shares


class _Reader(Dataset[Any]):
    """The data set that the DataLoader sees: its keys are shares, and its items whole batches."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        worker_init: Callable[[int], None] | None,
    ) -> None:
        self.dataset = dataset
        self.collate = collate
        self.worker_init = worker_init

    def start_worker(self, worker_id: int) -> None:
        # Users' code expects to find its own data set there. The class refuses plain assignment.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.worker_init is not None:
            self.worker_init(worker_id)

    def __getitem__(self, share: Share) -> Any:
        before = [stream.get_state() for stream in _STREAMS]
        try:
            batch = self.collate(self._samples(share))
        finally:
            for stream, state in zip(_STREAMS, before, strict=True):
                stream.set_state(state)
        return take_rows(batch, 0, 0) if share.empty else batch

    def _samples(self, share: Share) -> Any:
        for stream in _STREAMS:
            stream.seed(share.seed)
        fresh = [stream.get_state() for stream in _STREAMS]
        samples = self._fetch(share.indices[:1])
        if not (isinstance(samples, list) and len(samples) == 1):
            return self._fetch(share.indices)  # Its __getitems__ makes whole batches, which cannot be joined.
        # Seeding costs more than reading a small sample, so the first shows which streams need it.
        drawn = [s for s, state in zip(_STREAMS, fresh, strict=True) if not s.equal(state, s.get_state())]
        if not drawn:
            return samples + self._fetch(share.indices[1:])
        for seed, index in enumerate(share.indices[1:], share.seed + 1):
            for stream in drawn:
                stream.seed(seed)
            samples += self._fetch([index])
        return samples

    def _fetch(self, indices: list[int]) -> Any:
        if indices and (fetch_many := getattr(self.dataset, "__getitems__", None)):
            return fetch_many(indices)
        return [self.dataset[index] for index in indices]


def _unchanged(batch: Any) -> Any:
    """The DataLoader's collate_fn. Its default would turn tuples into lists and arrays into tensors."""
    return batch
