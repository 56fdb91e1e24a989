"""A checksum of a value that is the same in every process, to tell whether ranks or runs have the same."""

import os
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from oarlock.world import tree

_PLAIN = frozenset((str, bytes, int, float, bool, range, type(None)))
_DEPTH = 8  # Objects may refer to each other.


def fingerprint(value: Any, *, objects: bool = False, depth: int = _DEPTH) -> int:
    """Of numbers, text and arrays, in containers. Other objects count by their type, unless `objects`."""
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
    if not depth:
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
        return _of_text(kind.__name__)
    if kind.__repr__ is object.__repr__:
        return inner(getattr(value, "__dict__", None))
    return _of_text(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)))


def _of_text(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))
