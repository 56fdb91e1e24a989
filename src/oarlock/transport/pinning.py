"""Keeps Gloo objects from being freed by C++ code that holds the GIL.

Gloo's destructor joins its threads, and one that has just dropped a tensor needs the GIL: freeing a DDP
model after `destroy_process_group` hangs that way. An object that has never worked has no such thread.
"""

import os
import secrets
import threading
import weakref
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from oarlock._torch_compat.c10d import gloo_of, has_worked

_pinned: list[Any] = []
_inherited: list[Any] = []
_TOKEN = secrets.token_hex(8)


def pin(group: dist.ProcessGroup, gloo: Any = None) -> dist.ProcessGroup:
    """Has the group's Gloo object, or the one given, outlive it if it has to."""
    if gloo := gloo or gloo_of(group):
        weakref.finalize(group, _keep_if_used, gloo).atexit = False
    return group


def _keep_if_used(gloo: Any) -> None:
    if has_worked(gloo):
        _pinned.append(gloo)


def renew(store: dist.Store) -> dist.Store:
    """Hides the keys of this process's earlier default groups, whose store a pinned object keeps alive."""
    visit = store.add(f"oarlock/visits/{_TOKEN}/{os.getpid()}", 1)
    return store if visit == 1 else dist.PrefixStore(f"visit{visit}", store)


def release_at_exit() -> None:
    """Lets a file store remove its file. Python frees them without the GIL, but one may be stuck."""
    if _pinned:
        thread = threading.Thread(target=_pinned.clear, daemon=True)
        with suppress(RuntimeError):  # Python 3.12 starts no threads at exit
            thread.start()
            thread.join(1.0)


def forget_in_child() -> None:
    """A forked child has none of Gloo's threads, so it must not wait for them at exit."""
    _inherited.extend(_pinned)
    _pinned.clear()
