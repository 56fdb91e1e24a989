"""The fork server's own process. It has one thread, runs no tensor code, and leaves no descendant behind.

A request is a set of descriptors. The first is a socket on which the server tells of the child's
start and exit; if the asker hangs that up, the child gets SIGTERM.
"""

import atexit
import gc
import io
import json
import os
import selectors
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from oarlock.launch.forkserver import child
from oarlock.launch.forkserver.preload import PreloadedState
from oarlock.system import process as system

LAST_GRACE = 0.5
_MAX_FDS = 16
# A scheduler may send these to every process of a job. The launcher decides what they mean.
JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def main() -> None:
    control, owner, preload, user_modules, user_path = sys.argv[1:6]
    preloaded = PreloadedState()
    preloaded.load(preload.replace(",", " ").split(), user_modules.replace(",", " ").split(), user_path)
    fds = _Server(socket.socket(fileno=int(control)), int(owner), preloaded.error).serve()
    child.become(fds, preloaded)


def fork_from_caller(control: socket.socket) -> int:
    """Starts a server that is a copy of this process, and returns its id."""
    owner = os.getpid()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    if pid := os.fork():
        return pid
    # Nothing may return into the caller's stack, or run the caller's hooks and finalizers.
    code = 1
    try:
        os.setsid()
        gc.freeze()
        atexit._clear()
        callers_streams = sys.stdout, sys.stderr  # noqa: F841
        sys.stdout, sys.stderr = _unbuffered(1, "strict"), _unbuffered(2, "backslashreplace")
        child.become(_Server(control, owner, error="").serve(), None)
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(BaseException):
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


class _Server:
    def __init__(self, control: socket.socket, owner: int, error: str) -> None:
        self._control, self._owner, self._error = control, owner, error
        self._children: dict[int, socket.socket] = {}
        self._terminated: set[int] = set()
        self._selector = selectors.PollSelector()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        self._is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in (signal.SIGCHLD, *JOB_SIGNALS):
            signal.signal(number, lambda *_: None)
        system.adopt_orphans()
        system.set_open_files_limit()

    def serve(self) -> list[int]:
        """Returns only in a child, with the descriptors of its request."""
        self._selector.register(self._control, selectors.EVENT_READ)
        self._selector.register(self._woken, selectors.EVENT_READ)
        # A fork of the owner may hold the control socket open after the owner's death.
        while os.getppid() == self._owner:
            for key, _ in self._selector.select(0.5):
                if key.fileobj is self._woken:
                    self._woken.recv(4096)
                elif key.fileobj is not self._control:
                    self._selector.unregister(key.fileobj)
                    self._terminate(key.data)
                elif fds := self._answer():
                    return fds
            self._reap()
        self._end()

    def _terminate(self, pid: int) -> None:
        if pid not in self._terminated:
            self._terminated.add(pid)
            with suppress(OSError):
                os.kill(pid, signal.SIGTERM)

    def _answer(self) -> list[int]:
        try:
            data, fds, _, _ = socket.recv_fds(self._control, 1, _MAX_FDS)
        except ConnectionError:
            self._end()
        if not data:
            self._end()
        status = socket.socket(fileno=fds.pop(0))
        if pid := self._fork(status):
            self._children[pid] = status
            self._selector.register(status, selectors.EVENT_READ, pid)
        elif pid is None:
            status.close()
        else:
            # Said by the child itself, so that it runs only if the asker can learn of it, and end it.
            if not _tell(status, "started", os.getpid()):
                os._exit(1)
            status.close()
            return fds
        for fd in fds:
            os.close(fd)
        return []

    def _fork(self, status: socket.socket) -> int | None:
        if self._error:
            _tell(status, "refused", self._error)
            return None
        server = os.getpid()
        # A signal sent to the child before it has dropped our handlers would be lost.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        try:
            pid = os.fork()
            if pid == 0:
                self._detach(server)
            return pid
        except OSError as error:
            _tell(status, "refused", f"cannot start another process: {error.strerror}")
            return None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _detach(self, server: int) -> None:
        os.setsid()
        system.die_with_parent()
        if os.getppid() != server:
            os._exit(1)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, *JOB_SIGNALS):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._is_nohup:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        for connection in (self._control, self._woken, self._waker, *self._children.values()):
            connection.close()

    def _reap(self) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self._terminated.discard(pid)
            if status := self._children.pop(pid, None):
                _tell(status, "exited", os.waitstatus_to_exitcode(wait_status))
                with suppress(KeyError):
                    self._selector.unregister(status)
                status.close()

    def _end(self) -> NoReturn:
        """Asks every descendant to end, then kills them as they come to us, until none is left."""
        deadline = time.monotonic() + LAST_GRACE
        # As a rule only the store is left, which has just been killed.
        for _ in range(20):
            if self._reap():
                time.sleep(0.002)
        while self._reap() and time.monotonic() < deadline + 3:
            import psutil

            for process in psutil.Process().children(recursive=True):
                self._terminate(process.pid)
                if time.monotonic() > deadline:
                    with suppress(psutil.Error):
                        process.kill()
            time.sleep(0.01)
        os._exit(0)


def _unbuffered(fd: int, errors: str) -> io.TextIOWrapper:
    """As under `python -u`. A buffered file fails if a signal handler prints in the middle of a write."""
    return io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), errors=errors, write_through=True)


def _tell(status: socket.socket, event: str, value: int | str) -> bool:
    """Returns False if the asker has hung up."""
    try:
        status.sendall(json.dumps([event, value]).encode() + b"\n")
    except OSError:
        return False
    return True
