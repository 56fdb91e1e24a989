"""Activation checkpointing of a block."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

# Deep enough for a cache that holds caches that hold a list of layers.
_DEPTH = 6


def recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # A block may change an argument, such as a key-value cache. Its second run must see what the first saw.
    before = _snapshot((args, kwargs), _DEPTH)
    first = [(args, kwargs)]

    def run(*_: torch.Tensor) -> Any:
        positional, keywords = first.pop() if first else _snapshot(before, _DEPTH)
        return forward(*positional, **keywords)

    # The tensors tell `checkpoint` which devices' random state to restore.
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    return checkpoint(run, *tensors, use_reentrant=False)


def _snapshot(value: Any, depth: int) -> Any:
    """A copy of the containers and objects in `value` that shares its tensors and modules."""
    if not depth or isinstance(value, torch.Tensor | nn.Module) or callable(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(_snapshot(item, depth - 1) for item in value)
    if type(value) is dict:
        return {key: _snapshot(item, depth - 1) for key, item in value.items()}
    if not hasattr(value, "__dict__"):
        return value
    duplicate = copy.copy(value)
    if duplicate is not value:
        vars(duplicate).update(_snapshot(vars(value), depth))
    return duplicate
