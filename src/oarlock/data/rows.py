"""Which parts of a batch have an entry for each sample, and how many samples that is.

A tensor has its samples along the first axis. A list is either a column, with an entry for each sample, or
a record of fields like `(x, y)`. The reading is the one under which all parts agree on the count.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from oarlock.errors import ConfigError
from oarlock.world import tree

_ARRAYS = (Tensor, np.ndarray)
_SCALARS = (str, bytes, int, float, np.generic)

# From a batch's first tensor to its tensors' ids and the record: a dict or a tuple takes no weak reference.
_recorded = WeakIdKeyDictionary()


class Microbatches(list[Any]):
    """Ready microbatches, which `forward_backward`, `evaluate` and `predict` do not cut again."""


class Samples(NamedTuple):
    number: int
    doubt: str | None = None
    """Why `number` is a guess, or may not be what the loss is a mean over."""
    uncuttable: str | None = None
    """Why no part of the batch is sure to hold whole samples."""


def record_samples(batch: Any, count: int, order: int = 0) -> None:
    """For whoever collated the batch, and so knows how many samples went into it.

    `order` is a checksum, below 2**32, of whatever decides the global order. Ranks compare it.
    """
    if tensors := tree.tensors(batch):
        _recorded[tensors[0]] = set(map(id, tensors)), count, order


def count_samples(batch: Any) -> Samples:
    counts = _counts(batch, strict=True, root=True) or _counts(batch, strict=False, root=True)
    rows = _first_rows(batch)
    if (known := recorded(batch)[0]) is not None:
        if not known or known == rows or known in (counts or ()) or _is_column(batch, known, root=True):
            return Samples(known, None, _two_readings(batch, known, root=True))
        other = f"the batch has {known} samples, but {'no' if rows is None else rows} rows"
        return Samples(known, other if rows and rows % known else None, other)
    if not counts:
        if rows is None:
            raise ConfigError(
                f"cannot count the rows of a {type(batch).__name__}: a batch is a tensor with at least one "
                "axis, or a tuple, list, dict or dataclass that holds some"
            )
        return Samples(rows, None if counts is None else "the tensors of the batch differ in their rows")
    count = rows if rows in counts else len(batch) if _is_list(batch, counts) else max(counts)
    assert count is not None
    if len(counts) == 1 or not count or _has_only_records(batch, root=True):
        return Samples(count, None, _two_readings(batch, count, root=True))
    doubt = f"the batch has {' or '.join(map(str, sorted(counts)))} samples, as its lists may be read"
    return Samples(count, doubt, doubt)


def count_rows(batch: Any) -> int:
    return count_samples(batch).number


def take_rows(batch: Any, start: int, stop: int, count: int | None = None) -> Any:
    """Samples `start` to `stop` of `count`. What has no entry for each, such as a scalar, is passed on."""
    count = count_rows(batch) if count is None else count

    def take(value: Any) -> Any:
        if _is_column(value, count, root=value is batch):
            return value[start:stop]
        return value if tree.children(value) is None else tree.map_children(take, value)

    return take(batch)


def without_rows(batch: Any) -> Any:
    """The structure of a batch that was collated from one sample, with no rows."""
    return take_rows(batch, 0, 0, 1 if 1 in (_counts(batch, strict=True, root=True) or ()) else None)


def columns(batch: Any, count: int, *, root: bool = True) -> list[Any]:
    """The tensors, arrays and lists that have an entry for each of `count` samples."""
    if _is_column(batch, count, root=root):
        return [batch]
    return [column for item in tree.children(batch) or () for column in columns(item, count, root=False)]


def has_uncut_tensors(batch: Any, count: int, *, root: bool = True) -> bool:
    """Whether `take_rows` passes on more than scalars and single rows, or an object with tensors in it."""
    if _is_column(batch, count, root=root):
        return False
    if isinstance(batch, _ARRAYS):
        return bool(batch.ndim) and len(batch) != 1
    if (items := tree.children(batch)) is None:
        return bool(tree.tensors(getattr(batch, "__dict__", None)))
    return any(has_uncut_tensors(item, count, root=False) for item in items)


def recorded(batch: Any) -> tuple[int | None, int]:
    """The count and the order that `record_samples` was given, if the batch still has the same tensors."""
    tensors = tree.tensors(batch)
    entry = _recorded.get(tensors[0]) if tensors else None
    return entry[1:] if entry and entry[0] == set(map(id, tensors)) else (None, 0)


def _counts(value: Any, *, strict: bool, root: bool = False) -> set[int] | None:
    """The numbers of samples that a value can hold. None if it fits any.

    Unless `strict`, a single row may be broadcast, and a list of numbers may be a setting such as a size.
    """
    if isinstance(value, _ARRAYS):
        return {len(value)} if value.ndim and (strict or len(value) != 1) else None
    inner = _common(tree.children(value) or (), strict=strict)
    if not _is_uniform(value) or (root and _is_argument_list(value)):
        return inner
    if not strict and all(isinstance(item, _SCALARS) for item in value):
        return None
    return {len(value)} | (inner or set())


def _common(items: Iterable[Any], *, strict: bool) -> set[int] | None:
    found = [counts for item in items if (counts := _counts(item, strict=strict)) is not None]
    return set.intersection(*found) if found else None


def _is_uniform(value: Any) -> bool:
    """Whether a value is a list of things of one kind, as samples are."""
    return type(value) in (list, tuple) and len(set(map(_kind, value)) - {None}) <= 1


def _kind(item: Any) -> Any:
    if isinstance(item, Tensor):
        # An empty list of labels becomes a tensor of any dtype.
        return (item.ndim, item.dtype) if item.numel() else None
    return None if item is None else float if isinstance(item, _SCALARS) else type(item)


def _is_argument_list(batch: Any) -> bool:
    """Like `(x, y)`. Only a whole batch is taken for one on sight."""
    if not isinstance(batch, tuple) and len(batch) != 2:
        return False
    if any(isinstance(item, _ARRAYS) and item.ndim for item in batch):
        return True
    return all(map(_is_uniform, batch)) and len(set(map(len, batch))) == 1


def _is_list(value: Any, lengths: set[int]) -> bool:
    return _is_uniform(value) and len(value) in lengths


def _is_column(value: Any, count: int, *, root: bool = False) -> bool:
    if isinstance(value, _ARRAYS):
        return bool(value.ndim) and len(value) == count
    if not _is_list(value, {count}):
        return False
    if root and _is_argument_list(value):
        return not any(_is_column(item, count) for item in value)
    return all(isinstance(item, _SCALARS) for item in value) or count not in (
        _common(value, strict=True) or _common(value, strict=False) or ()
    )


def _has_only_records(value: Any, *, root: bool) -> bool:
    """Whether no list is likely to be a column: samples of one shape would have been stacked."""
    items = list(tree.children(value) or ())
    if _is_uniform(value) and len(items) > 2 and not (root and isinstance(value, tuple)):
        return len({getattr(item, "shape", index) for index, item in enumerate(items)}) == 1
    return all(_has_only_records(item, root=False) for item in items)


def _two_readings(value: Any, count: int, *, root: bool) -> str | None:
    if count < 2 or _is_column(value, count, root=root):
        return None
    if _is_list(value, {count}) and not (root and (count == 2 or isinstance(value, tuple))):
        return f"a list in the batch has {count} entries of {count} rows, and either may be the samples"
    found = (_two_readings(item, count, root=False) for item in tree.children(value) or ())
    return next(filter(None, found), None)


def _first_rows(batch: Any) -> int | None:
    rows = [len(leaf) for leaf in tree.leaves(batch) if isinstance(leaf, _ARRAYS) and leaf.ndim]
    return next((each for each in rows if each != 1), rows[0] if rows else None)
