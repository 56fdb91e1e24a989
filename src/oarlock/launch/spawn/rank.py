"""A rank's side of `oarlock.spawn`."""

import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from oarlock.errors import ConfigError
from oarlock.launch.forkserver.preload import skip_teardown
from oarlock.launch.spawn.exceptions import capture
from oarlock.launch.spawn.pickling import ReplyPickler, receive_call

# The first byte of a reply. It is written last, so a rank that is killed half-way has no reply.
RESULT, EXCEPTION = b"R", b"E"

_Call = tuple[Callable[..., Any], Sequence[Any], Sequence[object]]
"""The function, its arguments, and the definitions that the caller has too."""

_inherited: dict[int, _Call] = {}


@contextmanager
def inheritable(fn: Callable[..., Any], args: Sequence[Any], known: Sequence[object]) -> Iterator[int]:
    """Leaves a call where forks of this process find it, under the key that is yielded."""
    call = fn, args, known
    _inherited[id(call)] = call
    try:
        yield id(call)
    finally:
        del _inherited[id(call)]


def run_inherited(key: int, call_fd: int, reply_fd: int) -> None:
    import torch

    os.close(call_fd)
    torch.set_num_threads(1)
    _run(lambda: _inherited[key], reply_fd)


def run_sent(path: list[str], argv: list[str], call_fd: int, reply_fd: int) -> None:
    def receive() -> _Call:
        # A mapping has its own position, whereas the descriptor's is shared with the other ranks.
        with open(call_fd, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            (fn, args), known = receive_call(data)
        return fn, args, known

    sys.path[:], sys.argv[:] = path, argv
    for folder in path:
        # The server remembers that a folder did not exist, and it may by now.
        if sys.path_importer_cache.get(folder, True) is None:
            del sys.path_importer_cache[folder]
    _run(receive, reply_fd)
    skip_teardown()


def _run(get_call: Callable[[], _Call], reply_fd: int) -> None:
    from oarlock.world import init

    known: Sequence[object] = ()
    pid = os.getpid()
    try:
        # First, so that any CUDA tensors among the arguments, and the threads, find the rank set up.
        world = init()
        fn, args, known = get_call()
        result = fn(world, *args)
        try:
            _reply(reply_fd, RESULT, result, known)
        except Exception as error:
            raise ConfigError(
                f"the result ({type(result).__name__}) cannot be sent to the caller: {error}. "
                "Return plain data or tensors"
            ) from None
    except BaseException as error:
        if os.getpid() == pid:
            _reply(reply_fd, EXCEPTION, capture(error, known), known)
        raise


def _reply(fd: int, kind: bytes, value: object, known: Sequence[object]) -> None:
    with open(fd, "wb", closefd=False) as file:
        file.seek(len(kind))
        ReplyPickler(file, known).dump(value)
    os.pwrite(fd, kind, 0)
