"""The one place where a module's `forward` is replaced. Its class, keys and hooks are kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from oarlock._torch_compat.modules import entry_point

Wrapper = Callable[..., Any]
"""Is called as `wrapper(forward, *args, **kwargs)`."""


class Wrappers:
    """A wrapper that is added later runs outside the earlier ones. `apply.py` gives the order."""

    def __init__(self) -> None:
        self._originals: dict[tuple[nn.Module, str], Any] = {}

    def add(self, module: nn.Module, wrapper: Wrapper) -> None:
        name = entry_point(module)
        self._originals.setdefault((module, name), vars(module).get(name))
        inner = getattr(module, name)
        setattr(module, name, update_wrapper(partial(wrapper, inner), inner))

    def remove(self) -> None:
        for (module, name), original in self._originals.items():
            if original is None:
                delattr(module, name)
            else:
                setattr(module, name, original)

    @contextmanager
    def removed(self) -> Iterator[None]:
        wrapped = {key: getattr(*key) for key in self._originals}
        self.remove()
        try:
            yield
        finally:
            for (module, name), forward in wrapped.items():
                setattr(module, name, forward)
