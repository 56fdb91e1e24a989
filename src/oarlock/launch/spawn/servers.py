"""The fork servers that `spawn` keeps warm between calls."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from oarlock.errors import ConfigError
from oarlock.launch.loop import Loop
from oarlock.launch.process.client import PRELOAD, ForkServer
from oarlock.launch.process.variables import is_read_at_import
from oarlock.launch.store import start_helper

PRELOAD_VARIABLE = "OARLOCK_PRELOAD"
_READ_AT_START = ("PYTHON", "LD_", "DYLD_", "MALLOC_", "LC_", "LANG", "TZ", PRELOAD_VARIABLE)
# PyTorch sets this in the caller when it first makes an optimizer, which is no reason for a new server.
_SET_BY_TORCH = "TORCHINDUCTOR_CACHE_DIR"
# A test that changes such a variable for a while should not cost the usual server.
_MOST_KEPT = 2


@dataclass
class _Kept:
    server: ForkServer
    users: int = 0
    is_warm: bool = False


_lock = threading.Lock()
_kept: dict[frozenset[tuple[str, str]], _Kept] = {}
"""By the variables that a fork would read too late; the one used last comes last."""


@contextmanager
def warm_server(env: dict[str, str]) -> Iterator[ForkServer]:
    """A server that has finished its imports, and whose forks are like new interpreters with this `env`."""
    key = frozenset(
        (name, value)
        for name, value in env.items()
        if (is_read_at_import(name) or name.startswith(_READ_AT_START)) and name != _SET_BY_TORCH
    )
    with _lock:
        kept = _kept.pop(key, None)
        if kept is None or not kept.server.is_alive:
            if kept:
                kept.server.close()
            kept = _Kept(_new_server(env))
        _kept[key] = kept
        kept.users += 1
        for old in [old for old in list(_kept)[:-_MOST_KEPT] if not _kept[old].users]:
            _kept.pop(old).server.close()
    try:
        if not kept.is_warm:
            _wait_for_imports(kept.server)
            kept.is_warm = True
        yield kept.server
    finally:
        with _lock:
            kept.users -= 1


def _new_server(env: dict[str, str]) -> ForkServer:
    # The code of a test refers to pytest, whose import would take longer than the rest of a call.
    testing = ("oarlock.pytest_plugin.rank",) if "pytest" in sys.modules else ()
    return ForkServer(
        (*PRELOAD, *testing, "oarlock.launch.spawn.preload"),
        env,
        user_modules=env.get(PRELOAD_VARIABLE, "").replace(",", " ").split(),
        user_path=os.getcwd(),
        title=["oarlock.spawn"],
    )


def _wait_for_imports(server: ForkServer) -> None:
    """So that they do not count against the call's time limit."""
    loop = Loop()
    with closing(start_helper(server, loop, os.getpid, [])) as helper:
        loop.run_until(lambda: helper.exit_code is not None)


@contextmanager
def forked_server(env: dict[str, str]) -> Iterator[ForkServer]:
    """A copy of the caller as it is now, for one call."""
    import torch

    import oarlock.world  # noqa: F401  (once here, not once in each rank)

    if torch.distributed.is_initialized() or torch.cuda.is_initialized():
        raise ConfigError(
            'start_method="fork" cannot copy a process that has a process group or has used CUDA; '
            "leave start_method out"
        )
    with closing(ForkServer(env=env, fork=True)) as server:
        yield server


@atexit.register
def _close_all() -> None:
    for kept in _kept.values():
        kept.server.close()


def _forget_all() -> None:
    """The servers of a process are not its forks' to use or to end."""
    global _lock
    _lock = threading.Lock()
    _parents.extend(_kept.values())
    _kept.clear()


_parents: list[_Kept] = []  # Never freed, since a Popen that is freed looks for its process.
os.register_at_fork(after_in_child=_forget_all)
