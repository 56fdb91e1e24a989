"""Functions of the C library, any of which this system may lack."""

import ctypes
from functools import cache
from typing import Any


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def find(name: str) -> Any:
    """The function, or None. It asks the running system, while `os` has what Python's build machine had."""
    return getattr(_library(), name, None)
