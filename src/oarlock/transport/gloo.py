"""Keeps Gloo's threads from hanging or aborting a process that has done nothing wrong.

Such a thread drops a collective's tensors after the caller has moved on, and needs the GIL for that. Gloo's
destructor joins its threads, so C++ code that frees it while holding the GIL hangs, as when a DDP model is
freed after `destroy_process_group`. A Gloo object that has carried anything is therefore pinned until exit.
"""

import os
import secrets
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from oarlock._torch_compat.c10d import gloo_of, has_worked
from oarlock.system import memory

_pinned: list[Any] = []
_TOKEN = secrets.token_hex(8)


def pin(group: dist.ProcessGroup, gloo: Any = None) -> dist.ProcessGroup:
    """Has the group's Gloo object, or the one given, outlive it if it has to."""
    if gloo := gloo or gloo_of(group):
        weakref.finalize(group, _keep_if_used, gloo).atexit = False
    return group


def _keep_if_used(gloo: Any) -> None:
    if has_worked(gloo):
        _pinned.append(gloo)


def without_old_keys(store: dist.Store) -> dist.Store:
    """Hides the keys of this process's earlier default groups, whose store a pinned object keeps alive."""
    count = store.add(f"oarlock/default groups/{_TOKEN}/{os.getpid()}", 1)
    return store if count == 1 else dist.PrefixStore(f"init{count}", store)


def release_at_exit() -> None:
    """Lets a file store remove its file. Python frees them without the GIL, but one may be stuck."""
    if _pinned:
        thread = threading.Thread(target=_pinned.clear, daemon=True)
        with suppress(RuntimeError):  # Python 3.12 starts no threads at exit
            thread.start()
            thread.join(1.0)


def forget_in_child() -> None:
    """A forked child has none of Gloo's threads, so it must not wait for them at exit."""
    while _pinned:
        memory.leak(_pinned.pop())


def let_workers_finish() -> None:
    """Waits, without the GIL, until Gloo's threads all sleep. Only Linux shows that.

    If the interpreter is shutting down when one asks for the GIL, Python ends it in the middle of a
    destructor: "terminate called without an active exception".
    """
    deadline = time.monotonic() + 2
    quiet_polls = 0
    while quiet_polls < 2 and time.monotonic() < deadline and (states := _worker_states()):
        quiet_polls = quiet_polls + 1 if states == {"S"} else 0
        time.sleep(0.0005)


def _worker_states() -> set[str]:
    states = set()
    for file in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):
            _, is_worker, fields = file.read_text(errors="replace").partition("(pt_gloo_runloop) ")
            if is_worker:
                states.add(fields[0])
    return states
