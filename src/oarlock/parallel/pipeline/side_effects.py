"""Finds the blocks that hand something on other than by returning it: by an attribute, a hook or an argument.

A later stage cannot simply skip such a block. It runs the block's code on lazy tensors instead, which has the
same effects and computes only what is then used.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oarlock._torch_compat.modules import in_backward
from oarlock.world import tree

NONE, TENSORS, OTHER = range(3)
"""A later stage notices if it uses the tensors. For other effects it always replays the block."""


class SideEffects(TorchFunctionMode):
    """Watches the calls of one chunk."""

    def __init__(self) -> None:
        super().__init__()
        self.call: int | None = None
        self._made: dict[int, list[weakref.ref[Tensor]]] = {}
        self._current: list[weakref.ref[Tensor]] = []
        self._effects: dict[int, int] = {}
        self._changed_objects: set[int] = set()

    def run(
        self, block: nn.Module, seen: list[Any], forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """`seen` has the objects that this block has changed in earlier calls of the same pass."""
        call, self.call = self.call, None
        if call is None or in_backward():
            return forward(*args, **kwargs)
        self._current = self._made[call] = []
        given = [*args, *kwargs.values()]
        before, numbers = list(map(_contents, given)), _numbers(block)
        # Views tell a tensor that the block has kept from the one that its caller holds.
        with self:
            output = forward(*map(_alias, args), **{key: _alias(value) for key, value in kwargs.items()})
        changed = [
            value for value, contents in zip(given, before, strict=True) if _contents(value) != contents
        ]
        # An object such as a key-value cache matters elsewhere only by its tensors, unless it is used again.
        if numbers != _numbers(block) or any(
            tree.children(value) is not None or any(value is other for other in seen) for value in changed
        ):
            self._effects[call] = OTHER
        elif changed:
            self._changed_objects.add(call)
        seen += changed
        return _aliases(output, given)

    def found(self) -> dict[int, int]:
        """To be called while the code that made the calls still holds what it got from them."""
        calls = {id(ref()): call for call, made in self._made.items() for ref in made if ref() is not None}
        tensors = tuple(ref() for made in self._made.values() for ref in made if ref() is not None)
        # Autograd keeps tensors alive too, but only Python's objects can give them to later code.
        holders = (
            [holder for holder in gc.get_referrers(*tensors) if holder is not tensors] if tensors else []
        )
        kept = {calls[id(each)] for each in gc.get_referents(*holders) if id(each) in calls}
        return dict.fromkeys(self._changed_objects, OTHER) | dict.fromkeys(kept, TENSORS) | self._effects

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if made := tree.tensors(result):
            given = set(map(id, tree.tensors((args, kwargs))))
            self._current += [weakref.ref(tensor) for tensor in made if id(tensor) not in given]
        return result


def _alias(value: Any) -> Any:
    return (
        value.view_as(value)
        if isinstance(value, Tensor) and not value.is_sparse and not value.is_nested
        else value
    )


def _aliases(output: Any, given: list[Any]) -> Any:
    if any(output is each for each in given) or tree.children(output) is None:
        return _alias(output)
    return tree.map_children(lambda item: _aliases(item, given), output)


def _contents(value: Any) -> list[Any]:
    """Differs after any change to a container or an object, short of a write into a tensor."""
    seen: set[int] = set()

    def of(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) or callable(leaf) or id(leaf) in seen or not hasattr(leaf, "__dict__"):
            return leaf if isinstance(leaf, int | str) else id(leaf)
        seen.add(id(leaf))
        return list(map(of, tree.leaves(vars(leaf))))

    return list(map(of, tree.leaves(value)))


def _numbers(block: nn.Module) -> list[float]:
    """A whole number is taken for a counter or the size of a cache, which is the block's own business."""
    return [
        value
        for part in block.modules()
        for value in vars(part).values()
        if type(value) is float and value == value
    ]
