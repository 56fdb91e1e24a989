"""Turns a new fork into the process that was asked for."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import oarlock
from oarlock.launch.process.warmth import Warmth

# Keeps the working folder off the path, where a file of the user's could shadow a module that we import.
_BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), {home!r}]; import oarlock; sys.path.pop(); "
    "from {module} import main; main()"
)

_resume_from: tuple[int, Sequence[int], Sequence[str]] | None = None


@dataclass(frozen=True)
class Request:
    """A process to make: either a Python call or a program."""

    env: dict[str, str]
    cwd: str
    entry: bytes = b""
    """A pickled callable, which is given the request's extra descriptors."""
    program: Sequence[str] = ()
    path_first: Sequence[str] = ()
    """Folders to put before the interpreter's own on `sys.path`."""
    fresh: bool = False
    """Run the entry in a new interpreter."""
    title: Sequence[str] = ()


def python_command(module: str) -> list[str]:
    """The command line of a new interpreter that calls the module's `main`."""
    home = os.path.dirname(os.path.dirname(oarlock.__file__))
    options = vars(subprocess)[
        "_args_from_interpreter_flags"
    ]()  # Such as -O, as multiprocessing passes them on.
    return [sys.executable, *options, "-u", "-c", _BOOT.format(home=home, module=module)]


def become(fds: Sequence[int], warmth: Warmth | None) -> None:
    """Runs the request in a child of the server. Without `warmth`, the server is a copy of the caller."""
    global _resume_from
    request_fd, *streams = fds[:4]
    extras = fds[4:]
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    request = _read(request_fd)
    os.chdir(request.cwd)
    if request.program:
        _execute(request.program, request.env)
    _resume_from = request_fd, extras, request.title
    if request.fresh or (warmth and not warmth.suits(request.env, request.path_first)):
        start_afresh(request.env)
    env = (warmth.added_variables if warmth else {}) | request.env
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)
    if warmth:
        warmth.adopt()
    for fd in (request_fd, *extras):
        os.set_inheritable(fd, False)
    _enter(request, extras)


def is_forked() -> bool:
    return _resume_from is not None


def start_afresh(env: dict[str, str]) -> NoReturn:
    """Replaces this fork by a new interpreter, which runs the same request from its start."""
    assert _resume_from is not None
    request_fd, extras, title = _resume_from
    for fd in (request_fd, *extras):
        os.set_inheritable(fd, True)
    os.chdir(_read(request_fd).cwd)
    _execute([*python_command(__name__), ",".join(map(str, (request_fd, *extras))), *title], env)


def main() -> None:
    """Where a fresh interpreter begins."""
    request_fd, *extras = map(int, sys.argv[1].split(","))
    request = _read(request_fd)
    os.close(request_fd)
    for fd in extras:
        os.set_inheritable(fd, False)
    _enter(request, extras)


def _enter(request: Request, extras: Sequence[int]) -> None:
    sys.path[:] = [*request.path_first, *(folder for folder in sys.path if folder not in request.path_first)]
    pickle.loads(request.entry)(*extras)


def _read(fd: int) -> Request:
    with open(fd, "rb", closefd=False) as file:
        file.seek(0)
        request: Request = pickle.load(file)
    return request


def _execute(command: Sequence[str], env: dict[str, str]) -> NoReturn:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)
