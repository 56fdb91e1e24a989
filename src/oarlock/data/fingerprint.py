"""A checksum of a value that is the same in every process, to tell whether ranks or runs have the same."""

import math
import os
import re
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import Dataset

from oarlock.world import tree

_PLAIN = frozenset((str, bytes, bytearray, int, float, bool, range, type(None)))
_DEPTH = 8  # Objects may refer to each other.
_SPOTS = 16
_SMALL = 1 << 20


def fingerprint(value: Any, *, objects: bool = False, depth: int = _DEPTH) -> int:
    """Of numbers, text and arrays, in containers and attributes. With `objects`, a `repr` counts instead."""
    kind: Any = type(value)
    if kind in _PLAIN or (kind in (list, tuple) and _PLAIN.issuperset(map(type, value))):
        return _of_text(repr(value))
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            return 0
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes())
    if isinstance(value, os.PathLike):
        return _of_text(repr(os.fspath(value)))
    if depth <= 0:
        return 0

    def inner(item: Any) -> int:
        return fingerprint(item, objects=objects, depth=depth - 1)

    if isinstance(value, Mapping):
        return _of_text(repr(sorted((inner(key), inner(item)) for key, item in value.items())))
    if isinstance(value, set | frozenset):
        return _of_text(repr(sorted(map(inner, value))))
    if (items := value.flat if isinstance(value, np.ndarray) else tree.children(value)) is not None:
        return _of_text(repr([*map(inner, items)]))
    if not objects:
        # Not as deep, since a sample may refer to all of its data set.
        attributes = None if callable(value) else object.__getstate__(value)
        return _of_text(f"{kind.__name__} {fingerprint(attributes, depth=depth - 2)}")
    if kind.__repr__ is object.__repr__:
        return inner(getattr(value, "__dict__", None))
    return _of_text(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)))


def spot_check(dataset: Any, *, depth: int = 4) -> int:
    """Of a few of the entries that an indexed data set holds. Its `__getitem__` may be slow, or draw."""
    if type(dataset) in (list, tuple, range) or isinstance(dataset, torch.Tensor | np.ndarray):
        return fingerprint([dataset[index] for index in _spots(len(dataset))])
    hugging_face: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    if isinstance(dataset, hugging_face):
        return fingerprint(dataset.with_format("arrow")[_spots(len(dataset))].to_pydict())
    size, found = len(dataset), []
    for value in getattr(dataset, "__dict__", {}).values() if depth else ():
        # As in a TensorDataset or a ConcatDataset.
        several = type(value) in (list, tuple) and len(value) <= _SPOTS
        for part in [value, *value] if several else value.values() if _is_table(value) else [value]:
            with suppress(Exception):  # Most attributes are no data, and have no length.
                if isinstance(part, Dataset) or (len(part) == size and not isinstance(part, str | Mapping)):
                    found.append(spot_check(part, depth=depth - 1))
    return fingerprint(found)


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) and len(value) <= _SPOTS


def _spots(size: int) -> list[int]:
    return list(range(0, size, size // _SPOTS + 1))


def inner_state(value: Any) -> int | None:
    """Of all that an object refers to, to tell within one process whether it has changed. None if unknown."""
    pickler = _StatePickler()
    try:
        pickler.dump(value)
    except Exception:
        return None
    return pickler.sink.checksum


class _Sink:
    checksum = 0

    def write(self, data: Any) -> None:
        self.checksum = zlib.crc32(data, self.checksum)


class _StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self.sink = _Sink()
        super().__init__(self.sink)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            # It may be a mapped file of any size.
            step = math.prod(value.shape) // _SMALL + 1
            return int, (fingerprint(value[::step] if step > 1 else value),)
        return super().reducer_override(value)


def _of_text(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))
