"""Global batches in an order that no layout changes, and a position that a checkpoint can keep."""

import hashlib
import operator
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from oarlock.data.loader import Loader, Share
from oarlock.errors import CheckpointError, ConfigError
from oarlock.world import current_world


class Batches:
    """Yields this rank's rows of each global batch of `batch_size` samples, for `epochs` epochs.

    The order depends on `seed` and the epoch alone. No sample is repeated to pad: where the last batch is
    too short to go round, a rank gets a batch of the usual structure with no rows. Other keywords, such as
    `num_workers` and `collate_fn`, go to the DataLoader underneath.

    A loop goes on from where the last one broke off, or from a loaded checkpoint. After a loop that ran to
    its end, the next runs `epochs` more epochs.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        **loader_options: Any,
    ) -> None:
        _check_dataset(dataset)
        _check_loader_options(loader_options)
        self._size = len(dataset)
        self._batch_size = _whole_number("batch_size", batch_size, least=1)
        self._epochs = _whole_number("epochs", epochs, least=0)
        self._seed = _whole_number("seed", seed, least=0)
        self._shuffle = bool(shuffle)
        self._drop_last = bool(drop_last)
        if self._drop_last and self._size < self._batch_size:
            raise ConfigError(
                f"drop_last=True leaves nothing of {self._size} samples in batches of {batch_size}; "
                "use a smaller batch_size"
            )

        world = current_world()
        self._replicas = world.runtime.data_parallel_size
        self._replica = world.layout.data_parallel_rank

        self._step = 0
        self._epoch = 0
        self._position = 0  # in samples of this epoch, so that it means the same under another batch size
        self._rounds = 0  # loops that ran to their end before the present one
        self._ended = False
        self._moves = 0  # tells a running loop that a load, or another loop, has moved the position

        workers_seed = _mix("workers", self._seed, self._replica)
        self._loader = Loader(dataset, workers_seed, **loader_options)
        # Persistent workers serve one loop at a time, and `every_sample` may be called from within one.
        self._side_loader = Loader(dataset, workers_seed, **loader_options)

    @property
    def step(self) -> int:
        """How many batches have been yielded, those before a resume included."""
        return self._step

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, from 0."""
        return self._epoch

    def __len__(self) -> int:
        """The batches of all `epochs`: what `step` is at the end."""
        return self._epochs * len(self._starts(0, self._drop_last))

    def __iter__(self) -> Iterator[Any]:
        if self._ended:
            self._rounds += 1
            self._ended = False
        while True:
            epoch, starts = self._epoch, self._starts(self._position, self._drop_last)
            if not starts:
                epoch, starts = epoch + 1, self._starts(0, self._drop_last)
            if epoch >= (self._rounds + 1) * self._epochs:
                break
            for batch, start in zip(self._loader.read(self._shares(epoch, starts)), starts, strict=True):
                self._step += 1
                self._epoch = epoch
                self._position = self._size if start == starts[-1] else start + self._batch_size
                self._moves = moves = self._moves + 1
                yield batch
                if self._moves != moves:
                    break
        self._ended = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "epoch": self._epoch,
            "position": self._position,
            "rounds": self._rounds,
            **self._order(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._position = position_in(self, state)
        self._step, self._epoch, self._rounds = state["step"], state["epoch"], state["rounds"]
        self._ended = False
        self._moves += 1

    def _order(self) -> dict[str, Any]:
        """What decides the order of an epoch."""
        return {"samples": self._size, "shuffle": self._shuffle, "seed": self._seed}

    def _starts(self, position: int, drop_last: bool) -> range:
        return range(position, self._size - (self._batch_size - 1 if drop_last else 0), self._batch_size)

    def _shares(self, epoch: int, starts: range) -> Iterator[Share]:
        # NumPy has frozen RandomState's results, so a checkpoint's position keeps its meaning for good.
        shuffler = np.random.RandomState(_mix("order", self._seed, epoch))
        order = shuffler.permutation(self._size) if self._shuffle else np.arange(self._size)
        first_seed = _mix("samples", self._seed, epoch)
        for start in starts:
            each, extra = divmod(min(self._batch_size, self._size - start), self._replicas)
            rows = each + (self._replica < extra)
            first = start + self._replica * each + min(self._replica, extra) if rows else start
            yield Share(order[first : first + max(rows, 1)].tolist(), first_seed + first, empty=not rows)


def every_sample(batches: Batches) -> Iterator[Any]:
    """This rank's rows of one whole epoch, the last batch included. The position stays where it is."""
    return batches._side_loader.read(batches._shares(0, batches._starts(0, drop_last=False)))


def position_in(batches: Batches, state: Mapping[str, Any]) -> int:
    """Where `batches` stands once it has loaded `state`. Raises if it cannot go on from there exactly."""
    if state["position"] == state["samples"]:
        return batches._size
    changes = [
        f"{name} was {state[name]} and is now {value}"
        for name, value in batches._order().items()
        if state[name] != value
    ]
    if changes and state["position"]:
        raise CheckpointError(
            f"the data cannot resume in the middle of epoch {state['epoch']}, since its order has changed: "
            f"{', '.join(changes)}. Use the same data and seed, or a checkpoint from the end of an epoch."
        )
    return int(state["position"])


def _mix(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ConfigError(f"Batches needs a whole number of at least {least} for {name}, not {value!r}")
    return operator.index(value)


def _check_dataset(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise ConfigError("Batches takes a data set, not a DataLoader; pass the loader's .dataset")
    indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not indexable:
        raise ConfigError(
            f"Batches needs a data set with __len__ and __getitem__, and this {kind} is not one: a stream "
            "cannot be shuffled alike under every layout, nor resumed without reading it again. Index the "
            "data, or give forward_backward each rank's rows yourself."
        )
    if len(dataset) == 0:
        raise ConfigError(f"the {kind} given to Batches has no samples")


def _check_loader_options(options: Mapping[str, Any]) -> None:
    refused = [name for name in ("sampler", "batch_sampler", "generator") if name in options]
    if not options.get("in_order", True):
        refused.append("in_order=False")
    if refused:
        raise ConfigError(
            f"Batches sets the order itself, so it takes no {' or '.join(refused)}; use shuffle= and seed=, "
            "or wrap the data set in a Subset"
        )
