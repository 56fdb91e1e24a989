"""Turns a new fork into the process that was asked for, or into a fresh interpreter if it must."""

import builtins
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import oarlock
from oarlock.launch.forkserver.preload import PreloadedState
from oarlock.launch.rank.heartbeat import STACK_SIGNAL
from oarlock.system.process import set_open_files_limit

# Keeps the working folder off the path, where a file of the user's could shadow a module that we import.
_BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), {home!r}]; import oarlock; sys.path.pop(); "
    "from {module} import main; main()"
)

_fork: tuple[PreloadedState, "ProcessSpec", Sequence[int]] | None = None


@dataclass(frozen=True)
class ProcessSpec:
    """A process to make: either a Python call or a program."""

    env: dict[str, str]
    cwd: str
    open_files: int | None = None
    entry: bytes = b""
    """A pickled callable, which is given the extra descriptors."""
    program: Sequence[str] = ()
    path_first: Sequence[str] = ()
    """Folders to put before the interpreter's own on `sys.path`."""
    script: str = ""
    """The file that the entry will run, if any."""
    fresh: bool = False
    title: Sequence[str] = ()


def python_command(module: str) -> list[str]:
    """The command line of a new interpreter that calls the module's `main`."""
    home = os.path.dirname(os.path.dirname(oarlock.__file__))
    # Such as -O, as multiprocessing passes them on.
    options = vars(subprocess)["_args_from_interpreter_flags"]()
    return [sys.executable, *options, "-u", "-c", _BOOT.format(home=home, module=module)]


def become(fds: list[int], preloaded: PreloadedState | None) -> None:
    """`fds` are the spec, the standard streams and the extras. A caller's copy has no `preloaded`."""
    global _fork
    for number in range(3):
        os.dup2(fds[1], number)
        os.close(fds.pop(1))
    spec = _read(fds[0])
    os.chdir(spec.cwd)
    set_open_files_limit(spec.open_files)
    if spec.program:
        _execute(spec.program, spec.env)
    if spec.fresh or (preloaded and not preloaded.can_fork(spec.env, spec.path_first, spec.script)):
        _exec_fresh(spec, fds)
    env = (preloaded.added_variables if preloaded else {}) | spec.env
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)
    if preloaded:
        preloaded.reset_in_child()
        _fork = preloaded, spec, fds
    _enter(spec, fds)


def recheck_at_torch_import() -> None:
    """Asks `can_fork` again when the script first imports torch, as it may have changed the environment."""
    if _fork is None or "torch" not in sys.modules:
        return
    (preloaded, spec, fds), real_import, pid = _fork, builtins.__import__, os.getpid()

    def checked_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        global _fork
        importer = globals.get("__name__", "") if isinstance(globals, dict) else ""
        # If PyTorch's code is running, the script got hold of it some other way, and it is too late.
        is_late = importer.partition(".")[0] == "torch" or os.getpid() != pid
        package = "" if level or importer.startswith("oarlock.launch.") else name.partition(".")[0]
        if _fork and (is_late or package in ("torch", "oarlock")):
            # `import oarlock` need not import torch, so the script may still set a variable after it.
            if is_late or package == "torch":
                _fork = None
                if builtins.__import__ is checked_import:
                    builtins.__import__ = real_import
            if not is_late and not preloaded.can_fork(os.environ):
                print(
                    f"oarlock: the script set {preloaded.changed_variables(os.environ)[0]} before importing "
                    "torch, so it starts again in a fresh interpreter; `--start-method spawn` avoids this",
                    file=sys.stderr,
                )
                faulthandler.unregister(STACK_SIGNAL)
                _exec_fresh(spec, fds)
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = checked_import


def _exec_fresh(spec: ProcessSpec, fds: Sequence[int]) -> NoReturn:
    for fd in fds:
        os.set_inheritable(fd, True)
    os.chdir(spec.cwd)
    _execute([*python_command(__name__), ",".join(map(str, fds)), *spec.title], spec.env)


def main() -> None:
    """Where a fresh interpreter begins."""
    fds = [int(fd) for fd in sys.argv[1].split(",")]
    _enter(_read(fds[0]), fds)


def _enter(spec: ProcessSpec, fds: Sequence[int]) -> None:
    for fd in fds:
        os.set_inheritable(fd, False)
    sys.path[:] = [*spec.path_first, *(folder for folder in sys.path if folder not in spec.path_first)]
    pickle.loads(spec.entry)(*fds[1:])


def _read(fd: int) -> ProcessSpec:
    spec: ProcessSpec = pickle.loads(os.pread(fd, os.fstat(fd).st_size, 0))
    return spec


def _execute(command: Sequence[str], env: dict[str, str]) -> NoReturn:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)
