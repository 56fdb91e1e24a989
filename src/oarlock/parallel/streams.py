"""Random streams that differ between replicas and agree within one, whatever the script has seeded."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from oarlock.parallel.axes import Axes


class Streams:
    """Every forward pass gets a seed of its own, from rank 0's seed, the step, the replica and the pass."""

    def __init__(self, axes: Axes) -> None:
        self.seed = 0
        self.step = 0
        self._axes = axes
        self._accelerator = None if axes.device.type == "cpu" else torch.get_device_module(axes.device)

    def seed_for(self, *key: int) -> int:
        return hash((self.seed, self.step, self._axes.data.index, *key))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Leaves the script's own streams where they were. One process uses them, as a plain loop does."""
        with ExitStack() as stack:
            if self._axes.world.size > 1:
                stack.callback(torch.set_rng_state, torch.get_rng_state())
                if self._accelerator:
                    stack.callback(self._accelerator.set_rng_state, self._accelerator.get_rng_state())
            if self._axes.replica_size > 1:
                stack.callback(random.setstate, random.getstate())
                stack.callback(np.random.set_state, np.random.get_state())
            yield

    def start(self, seed: int) -> None:
        """Begins a forward pass, within `preserved`."""
        if self._axes.world.size > 1:
            self.reseed(seed)
        if self._axes.replica_size > 1:
            # Every rank of a replica runs the loss function, and each must draw the same numbers in it.
            random.seed(seed)
            np.random.seed(seed % 2**32)

    def reseed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._accelerator:
            self._accelerator.manual_seed(seed)
