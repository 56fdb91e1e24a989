"""The random streams of a rank: Python's, NumPy's, torch's, and those of its models' dropout."""

import hashlib
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from oarlock.checkpoint import values
from oarlock.checkpoint.chunks import bytes_of
from oarlock.checkpoint.entry import Plan, Saved
from oarlock.checkpoint.model import ModelEntry
from oarlock.checkpoint.tensors import Incoming, Outgoing
from oarlock.checkpoint.values import Json


class _Stream(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _get_python() -> tuple[Any, ...]:
    version, words, gaussian = random.getstate()
    return version, np.array(words, np.int64), gaussian  # as an array, it stays out of the manifest


def _set_python(state: tuple[Any, ...]) -> None:
    version, words, gaussian = state
    random.setstate((version, tuple(words.tolist()), gaussian))


def _streams(device: torch.device) -> dict[str, _Stream]:
    streams = {
        "python": _Stream(_get_python, _set_python, random.seed),
        "numpy": _Stream(lambda: np.random.get_state(legacy=False), np.random.set_state, np.random.seed),
        "cpu": _Stream(torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed),
    }
    if device.type != "cpu":
        module = torch.get_device_module(device.type)
        streams[device.type] = _Stream(module.get_rng_state, module.set_rng_state, module.manual_seed)
    return streams


def fingerprints(device: torch.device) -> dict[str, bytes]:
    """Equal on two ranks for the streams that are in the same state."""
    return {name: _digest(stream.get()) for name, stream in _streams(device).items()}


def _digest(state: Any) -> bytes:
    digest = hashlib.sha256()

    def store(where: str, tensor: torch.Tensor) -> str:
        digest.update(bytes_of(tensor))
        return where

    digest.update(repr(values.encode(state, "", store)).encode())
    return digest.digest()


def in_step(of_ranks: list[dict[str, bytes]]) -> set[str]:
    """The streams that are in the same state on all ranks."""
    return {name for name, first in of_ranks[0].items() if all(r.get(name) == first for r in of_ranks)}


class StreamsEntry:
    """Under the same layout each rank gets its own streams back.

    Under another, a stream that the script keeps in step on all ranks goes on from rank 0's. One that it
    keeps apart is reseeded from its present state and the checkpoint: it stays apart, and replays nothing.
    """

    name = "random streams"
    type = "dict"

    def __init__(self, models: Sequence[ModelEntry], device: torch.device, in_step: set[str]) -> None:
        self._models = models
        self._device = device
        self._in_step = in_step

    def encode(self, tensors: Outgoing) -> Json:
        state = {name: stream.get() for name, stream in _streams(self._device).items()}
        return tensors.encode(state | {model.name: model.state.random() for model in self._models}, self.name)

    def plan(self, saved: Saved, tensors: Incoming) -> Plan:
        state = tensors.decode(saved.stored.states[saved.own or 0])

        def finish() -> None:
            present, salt = fingerprints(self._device), _digest(state)
            for name, stream in _streams(self._device).items():
                if name in state and (saved.own is not None or name in self._in_step):
                    stream.set(state[name])
                else:
                    stream.seed(int.from_bytes(hashlib.sha256(present[name] + salt).digest()[:4]))
            for model in self._models:
                if state.get(model.name):
                    model.state.set_random(state[model.name])

        return Plan(finish)
