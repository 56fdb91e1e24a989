"""Holds off the garbage collector while one thread reads the stacks of others.

Python 3.11 may collect in the middle of making a frame object. If a finalizer then lets go of the GIL, as a
tensor's does, the frame's own thread moves on, and the process crashes. Later Pythons collect between
bytecodes only.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1
_usual_threshold = gc.get_threshold()[0]


@contextmanager
def collector_paused() -> Iterator[None]:
    """By its threshold, since the script's threads may call `gc.disable` meanwhile. For one thread only."""
    global _usual_threshold
    # The script may have read our threshold during an earlier pause, and put it back since.
    if sys.version_info < (3, 12) and (threshold := gc.get_threshold()[0]) != _NEVER:
        _usual_threshold = threshold
        gc.set_threshold(_NEVER)
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    if gc.get_threshold()[0] == _NEVER:
        gc.set_threshold(_usual_threshold)


os.register_at_fork(after_in_child=_resume)
