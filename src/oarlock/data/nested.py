"""Batches as nests of tensors: tuples, lists, mappings and dataclasses, with rows along the first axis."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from oarlock.errors import ConfigError


def map_tensors(fn: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """A batch of the same structure, with `fn` applied to each tensor."""
    return _map(lambda leaf: fn(leaf) if isinstance(leaf, torch.Tensor) else leaf, batch)


def count_rows(batch: Any) -> int:
    """The length of the first tensor's first axis; in a batch without tensors, of the first column."""
    leaves: list[Any] = []
    _map(leaves.append, batch)
    columns = [leaf for leaf in leaves if _is_column(leaf)]
    if not columns:
        raise ConfigError(
            f"cannot count the rows of a {type(batch).__name__}: a batch is a tensor with at least one "
            "axis, or a tuple, list, dict or dataclass that holds some"
        )
    return len(next((column for column in columns if isinstance(column, torch.Tensor)), columns[0]))


def take_rows(batch: Any, start: int, stop: int) -> Any:
    """Rows `start` to `stop`. What has not one entry for each row, such as a scalar, is passed on whole."""
    rows = count_rows(batch)
    return _map(lambda leaf: leaf[start:stop] if _is_column(leaf) and len(leaf) == rows else leaf, batch)


def _is_column(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0
    # Collating leaves strings as a plain sequence, one for each row.
    return type(value) in (list, tuple) and all(isinstance(item, str | bytes | int | float) for item in value)


def _map(fn: Callable[[Any], Any], batch: Any) -> Any:
    if _is_column(batch):
        return fn(batch)
    if isinstance(batch, Mapping):
        values = {key: _map(fn, value) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return values
        result = copy.copy(batch)
        result.update(values)
        return result
    if isinstance(batch, tuple | list):
        items = [_map(fn, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, _map(fn, getattr(batch, field.name)))
        return record
    return fn(batch)
