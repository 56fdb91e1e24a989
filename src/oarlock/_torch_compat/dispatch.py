"""Tensor subclasses that work below autograd, and what ATen's operators declare about themselves."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T", bound=Tensor)

no_torch_function: Any = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it makes operations return plain tensors, as `nn.Parameter` does."""


def make_wrapper(cls: type[T], like: Tensor, device: torch.device) -> T:
    """A tensor with a shape, strides and a device, but no memory. Its class gets every operation on it."""
    wrapper: T = Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    return wrapper


def without_dispatch() -> AbstractContextManager[Any]:
    """Lets an operator such as `unsqueeze_` change the shape of the wrapper itself."""
    return torch._C._DisableTorchDispatch()


def without_torch_function() -> AbstractContextManager[Any]:
    """For a subclass's `__torch_function__` to call the function without being called again."""
    return torch._C.DisableTorchFunctionSubclass()


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[str, Any, bool]]:
    """The name and the value of each given argument, and whether the operator writes to it."""
    for index, declared in enumerate(op._schema.arguments):
        if index < len(args) or declared.name in kwargs:
            value = args[index] if index < len(args) else kwargs[declared.name]
            yield declared.name, value, declared.alias_info is not None and declared.alias_info.is_write
