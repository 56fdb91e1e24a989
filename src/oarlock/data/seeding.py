"""Lets a data set draw from the global random generators without touching the training's state.

This happens for every batch, and `rng.preserved()` takes longer than reading a small one: NumPy copies its
state a word at a time. So here NumPy's bit generator is swapped instead.
"""

import ctypes
import hashlib
import random
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from oarlock.world import rng

GENERATORS = frozenset(rng.generators())
_MT19937_BYTES = 625 * 4


def mix(*parts: object) -> int:
    """A seed for one purpose. Checkpoints depend on its results."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def seed(value: int, names: Iterable[str] = GENERATORS) -> None:
    generators = rng.generators()
    for name in names:
        generators[name].seed(value)


class PrivateRng:
    """Inside `with`, the global generators are others. They go on from the last time if `continues`."""

    def __init__(self, *, continues: bool = False) -> None:
        self._outside, self._inside = _Saved(), _Saved() if continues else None
        self._bits = np.random.MT19937(0)

    def __enter__(self) -> None:
        self._outside.take()
        if self._inside is None or self._inside.bits is None:
            set_bit_generator(self._bits)
        else:
            self._inside.restore()

    def __exit__(self, *exception: object) -> None:
        if self._inside is not None:
            self._inside.take()
        self._outside.restore()


class _Saved:
    bits: Any = None
    _words: bytes | None = None
    _numpy: Any = None

    def take(self) -> None:
        self._python, self._torch = random.getstate(), torch.default_generator.get_state()
        self.bits, words = get_bit_generator(), _numpy_words()
        # A swap loses the second of a pair of normal draws, which only the slow way shows.
        if words is None or words != self._words or self._numpy["has_gauss"]:
            self._words, self._numpy = words, np.random.get_state(legacy=False)

    def restore(self) -> None:
        random.setstate(self._python)
        torch.default_generator.set_state(self._torch)
        set_bit_generator(self.bits)
        if self._numpy["has_gauss"]:
            np.random.set_state(self._numpy)


def _numpy_words() -> bytes | None:
    bits: Any = get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return None
    return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)


def _torch_words() -> bytes:
    return torch.default_generator.get_state().numpy().tobytes()


def watch() -> Callable[[], frozenset[str]]:
    """Returns a function that names the generators which have moved since."""

    def look() -> dict[str, Any]:
        return {"python": random.getstate(), "numpy": _numpy_words(), "cpu": _torch_words()}

    before = look()
    return lambda: frozenset(name for name, state in look().items() if state != before[name])


# Python's state is slow to get, and its next draw tells as much.
_PROBES: dict[str, Callable[[], object]] = {
    "python": random.random,
    "numpy": _numpy_words,
    "cpu": _torch_words,
}


def moved_from_zero(names: Iterable[str]) -> frozenset[str]:
    """Which have drawn since `seed(0)`. Faster than `watch`, but they must be seeded again afterwards."""
    expected = _probes_at_zero()
    return frozenset(name for name in names if _PROBES[name]() != expected[name])


@cache
def _probes_at_zero() -> dict[str, object]:
    with PrivateRng():
        seed(0)
        return {name: probe() for name, probe in _PROBES.items()}
