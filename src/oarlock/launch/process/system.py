"""What the operating system offers to tie processes together. Off Linux, these do nothing."""

import ctypes
import os
import signal
import sys

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def die_with_parent(parent: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Makes this process the parent of descendants whose own parent dies, even in another session."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def skip_inherited_destructors() -> None:
    """At exit, C's handlers run only as far back as this call.

    Those from before the fork only free libtorch's tables, which takes a third of a second.
    Handlers run last to first, so the C streams are flushed and then the process ends with its status.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
