"""The global random number generators of a process: Python's, NumPy's, torch's and the accelerator's."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

CPU = torch.device("cpu")


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


@cache
def generators(device: torch.device = CPU) -> dict[str, Generator]:
    """By the names under which checkpoints store their states."""
    found = {
        "python": Generator(random.getstate, random.setstate, random.seed),
        "numpy": Generator(lambda: np.random.get_state(legacy=False), np.random.set_state, _seed_numpy),
        # Not torch.manual_seed, which is slow and seeds every accelerator too.
        "cpu": Generator(torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed),
    }
    if device.type != "cpu":
        module = torch.get_device_module(device.type)
        found[device.type] = Generator(module.get_rng_state, module.set_rng_state, module.manual_seed)
    return found


def get_state(device: torch.device = CPU) -> dict[str, Any]:
    return {name: generator.get_state() for name, generator in generators(device).items()}


def set_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    for name, generator in generators(device).items():
        generator.set_state(state[name])


def seed(value: int, device: torch.device = CPU) -> None:
    for generator in generators(device).values():
        generator.seed(value)


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Afterwards every generator is where it was before."""
    state = get_state(device)
    try:
        yield
    finally:
        set_state(state, device)


def _seed_numpy(value: int) -> None:
    # The offset keeps NumPy's Mersenne Twister from repeating torch's.
    np.random.seed((value + 2**31) % 2**32)
