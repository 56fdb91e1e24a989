"""Follows values through a forward pass, to learn what each part of it depends on."""

import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oarlock._torch_compat.modules import version
from oarlock.parallel.slots import local

Sources = frozenset[Hashable]

# These take from one argument only its shape, dtype or device.
_FORM_OF_FIRST = re.compile(r"(zeros|ones|full|rand|randn|randint)_like|new_(zeros|ones|full|tensor)")
_FORM_OF_SECOND = re.compile(r"to|(type|view|expand|reshape)_as")
# These turn values into Python objects or into shapes, after which anything may depend on them.
_ESCAPES = re.compile(
    r"item|tolist|numpy|equal|allclose|is_nonzero|nonzero|argwhere|masked_select|unique\w*|bincount"
    r"|__(bool|int|float|complex|index|array|contains|dlpack)__"
)
# Tensors that are made in inference mode have no version to tell a change.
_IN_PLACE = re.compile(r"\w*[^_]_|__(iadd|isub|imul|itruediv|setitem)__")
_RANDOM = re.compile(r"rand\w*|bernoulli_?|normal_?|uniform_|multinomial|dropout")


class Flow(TorchFunctionMode):
    """Labels each storage with the sources of its values. Views share their base's label."""

    def __init__(self) -> None:
        super().__init__()
        self._labels: WeakKeyDictionary[torch.UntypedStorage, Sources] = WeakKeyDictionary()
        self._escaped: Sources = frozenset()
        self._read: set[Hashable] = set()
        self._watched: dict[torch.UntypedStorage, Hashable] = {}
        self.inside: Hashable | None = None
        """While set, this is the only source of whatever is computed."""
        self.paused = False

    def label(self, tensor: Tensor, source: Hashable) -> None:
        self._labels[_storage(tensor)] = frozenset([source])

    def watch(self, tensor: Tensor, name: Hashable) -> None:
        """Reports reads of this very tensor, but not of what is computed from it."""
        self._watched[_storage(tensor)] = name

    def read(self, tensors: Iterable[Tensor]) -> Sources:
        sources: set[Hashable] = set()
        for storage in map(_storage, tensors):
            sources |= self._labels.get(storage, frozenset())
            if storage in self._watched:
                self._read.add(self._watched[storage])
        self._read |= sources
        return frozenset(sources)

    def take_reads(self) -> Sources:
        """What has been read since the last call."""
        reads, self._read = self._escaped | self._read, set()
        return reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        inputs = list(_tensors((args, tuple(kwargs.values()))))
        versions = [version(tensor) for tensor in inputs]
        result = func(*args, **kwargs)
        outputs = list(_tensors(result))
        changed = [
            tensor for tensor, before in zip(inputs, versions, strict=True) if version(tensor) != before
        ]
        if inputs and inputs[0].is_inference() and _IN_PLACE.fullmatch(name):
            changed.append(inputs[0])
        if self.inside is None:
            self._escaped |= self.read(_escaping(name, args, inputs))
        elif _ESCAPES.fullmatch(name):
            self.read(inputs)
        # A view computes nothing, and only what is done with it counts.
        written = (
            {_storage(tensor) for tensor in outputs}.difference(map(_storage, inputs)) if outputs else set()
        )
        written.update(map(_storage, changed))
        if written:
            used = inputs[1:] if _FORM_OF_FIRST.fullmatch(name) else inputs
            sources = self.read(used[:1] if _FORM_OF_SECOND.fullmatch(name) else used)
            # A constant that a block caches, such as a table of positions, is the same on any stage.
            if self.inside is not None and (sources or _RANDOM.fullmatch(name)):
                sources = frozenset([self.inside])
            for storage in written:
                self._labels[storage] = self._labels.get(storage, frozenset()) | sources
        return result


def _escaping(name: str, args: Any, inputs: list[Tensor]) -> list[Tensor]:
    if _ESCAPES.fullmatch(name) or (name == "where" and len(args) == 1):
        return inputs
    if name == "__getitem__":
        return [index for index in inputs[1:] if index.dtype == torch.bool]
    return []


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    tensor = local(tensor)
    if tensor.layout == torch.sparse_coo:
        return tensor.coalesce().values().untyped_storage()
    return (tensor if tensor.layout == torch.strided else tensor.values()).untyped_storage()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
