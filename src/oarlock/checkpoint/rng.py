"""The RNG state of a rank in a checkpoint: Python's, NumPy's, torch's, and that of its models' dropout."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from oarlock.checkpoint import values
from oarlock.checkpoint.shards import bytes_of
from oarlock.checkpoint.state import LoadPlan, ModelEntry, SavedState
from oarlock.checkpoint.tensors import TensorsToLoad, TensorsToSave
from oarlock.checkpoint.values import Json
from oarlock.world import rng


def fingerprints(device: torch.device) -> dict[str, bytes]:
    """Equal on two ranks for the generators that are in the same state."""
    return {name: _digest(state) for name, state in _state(device).items()}


def in_sync(of_ranks: list[dict[str, bytes]]) -> set[str]:
    """The generators that are in the same state on all ranks."""
    return {name for name, first in of_ranks[0].items() if all(r.get(name) == first for r in of_ranks)}


def _state(device: torch.device) -> dict[str, Any]:
    state = rng.get_state(device)
    version, words, gaussian = state["python"]
    # As an array, the words stay out of the manifest.
    return state | {"python": (version, np.array(words, np.int64), gaussian)}


def _digest(state: Any) -> bytes:
    node = values.encode(state, "", lambda _, tensor: hashlib.sha256(bytes_of(tensor)).hexdigest())
    return hashlib.sha256(repr(node).encode()).digest()


class RngEntry:
    """Under the same layout each rank gets its own state back.

    Under another, a generator that the script keeps in sync on all ranks goes on from rank 0's. One that it
    keeps apart is reseeded from its present state and the checkpoint: it stays apart, and replays nothing.
    """

    name = "random streams"
    type = "dict"

    def __init__(self, models: Sequence[ModelEntry], device: torch.device, in_sync: set[str]) -> None:
        self._models, self._device, self._in_sync = models, device, in_sync

    def encode(self, tensors: TensorsToSave) -> Json:
        dropout = {model.name: model.state.random() for model in self._models}
        return tensors.encode(_state(self._device) | dropout, self.name)

    def plan(self, saved: SavedState, tensors: TensorsToLoad) -> LoadPlan:
        state = tensors.decode(saved.stored.states[saved.own or 0])

        def finish() -> None:
            present, salt = fingerprints(self._device), _digest(state)
            version, words, gaussian = state["python"]
            state["python"] = version, tuple(words.tolist()), gaussian
            for name, generator in rng.generators(self._device).items():
                if name in state and (saved.own is not None or name in self._in_sync):
                    generator.set_state(state[name])
                else:
                    generator.seed(int.from_bytes(hashlib.sha256(present[name] + salt).digest()[:4]))
            for model in self._models:
                if state.get(model.name):
                    model.state.set_random(state[model.name])

        return LoadPlan(finish)
