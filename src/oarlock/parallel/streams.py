"""Random streams that differ between replicas and agree within one, whatever the script has seeded."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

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
    def seeded(self, seed: int) -> Iterator[None]:
        """Seeds the generators for a while. The script's own streams are left where they were."""
        host = torch.get_rng_state()
        device = self._accelerator and self._accelerator.get_rng_state()
        # Every rank of a replica runs the loss function, and each must draw the same numbers in it.
        others = (random.getstate(), np.random.get_state()) if self._axes.replica_size > 1 else None
        try:
            self.reseed(seed)
            if others:
                random.seed(seed)
                np.random.seed(seed % 2**32)
            yield
        finally:
            torch.set_rng_state(host)
            if self._accelerator:
                self._accelerator.set_rng_state(device)
            if others:
                random.setstate(others[0])
                np.random.set_state(others[1])

    def reseed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._accelerator:
            self._accelerator.manual_seed(seed)
