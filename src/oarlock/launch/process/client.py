"""The launcher's handle on the fork server, and on the processes that it forks."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from oarlock.errors import ConfigError, OarlockError
from oarlock.launch.loop import Channel, Loop, hang_up
from oarlock.launch.process import server
from oarlock.launch.process.child import Request, python_command

PRELOAD = (
    "torch",
    "torch._dynamo",
    "oarlock.transport",
    "oarlock.launch.rank.native",
    "oarlock.launch.rank.main",
)
"""Half of a training script's import time is Dynamo's, which the first optimizer pulls in."""


def anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("oarlock"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class ForkServer:
    """A process that imports modules once and forks others. It ends, and ends them, when its maker does.

    Returns at once; requests queue while it imports. Any number of threads may share it.
    `user_modules` are imported after `preload`, with `user_path` first on `sys.path`. `title` is for `ps`.
    With `fork` the server is a copy of this process as it is now, and not a new interpreter.
    """

    def __init__(
        self,
        preload: Sequence[str] = PRELOAD,
        env: Mapping[str, str] | None = None,
        *,
        user_modules: Sequence[str] = (),
        user_path: str = "",
        title: Sequence[str] = (),
        fork: bool = False,
    ) -> None:
        self._control, theirs = socket.socketpair()
        self._lock = threading.Lock()
        self.env = dict(os.environ if env is None else env)
        self._process: subprocess.Popen[bytes] | _Forked
        with theirs:
            if fork:
                self._process = _Forked(server.fork_from_caller(theirs))
                return
            settings = [
                str(theirs.fileno()),
                str(os.getpid()),
                ",".join(preload),
                ",".join(user_modules),
                user_path,
            ]
            self._process = subprocess.Popen(
                [*python_command(server.__name__), *settings, *title],
                env=self.env,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def request(self, fds: Sequence[int]) -> None:
        try:
            with self._lock:
                socket.send_fds(self._control, [b"f"], fds)
        except OSError as error:
            raise OarlockError(f"the process that forks the ranks has died: {error}") from None

    def close(self) -> None:
        """Ends the server and every process that descends from it."""
        hang_up(self._control)
        # It heeds this only while it is still importing, when it has no children.
        self._process.terminate()
        deadline = time.monotonic() + 5
        while self.is_alive and time.monotonic() < deadline:
            time.sleep(0.002)
        if self.is_alive:
            self._process.kill()


class _Forked:
    """As much of `Popen` as the server's handle needs, for a process made by `os.fork`."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._is_reaped = False

    def poll(self) -> int | None:
        with contextlib.suppress(ChildProcessError):
            if not self._is_reaped and not os.waitpid(self._pid, os.WNOHANG)[0]:
                return None
        self._is_reaped = True
        return 0

    def terminate(self) -> None:
        """It imports nothing, so there is nothing to cut short."""

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)


class Process:
    """A child of the fork server, and the leader of its own session.

    `fds` are its stdin, stdout and stderr, and then the arguments of the request's entry.
    """

    def __init__(
        self,
        fork_server: ForkServer,
        loop: Loop,
        request: Request,
        fds: Sequence[int],
        on_exit: Callable[[], object] = lambda: None,
    ) -> None:
        self.pid: int | None = None
        self.exit_code: int | None = None
        self._on_exit = on_exit
        ours, theirs = socket.socketpair()
        self._status: Channel[tuple[str, int | str]] = Channel(
            loop, ours, tuple[str, int | str], self._on_status, self._on_server_lost
        )
        with theirs, anonymous_file() as file:
            with open(file.fileno(), "wb", closefd=False) as buffered:
                pickle.dump(request, buffered)
            fork_server.request([theirs.fileno(), file.fileno(), *fds])

    @property
    def is_running(self) -> bool:
        return self.pid is not None and self.exit_code is None

    def send_signal(self, number: int) -> None:
        if self.pid is not None and self.exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def signal_group(self, number: int) -> bool:
        """Signals the process and its descendants. Returns whether there were any."""
        if self.pid is None:
            return False
        if self.exit_code is not None and _can_signal(os.kill, self.pid, 0):
            return False  # The number belongs to another process by now.
        # A process that has only just been forked has no group yet.
        return _can_signal(os.killpg, self.pid, number) or (
            self.is_running and _can_signal(os.kill, self.pid, number)
        )

    def close(self) -> None:
        """Kills what is left of it. If it has not started yet, it never will."""
        unread = dict(self._status.close_with_unread())
        if "started" in unread:
            self.pid = int(unread["started"])
        if "exited" in unread:
            self.exit_code = int(unread["exited"])
        self.signal_group(signal.SIGKILL)
        if self.is_running:
            self.exit_code = -signal.SIGKILL

    def _on_status(self, status: tuple[str, int | str]) -> None:
        event, value = status
        if event == "refused":
            raise ConfigError(value)
        if event == "started":
            self.pid = int(value)
        else:
            self.exit_code = int(value)
            self._status.close()
            self._on_exit()

    def _on_server_lost(self) -> None:
        raise OarlockError("the process that forks the ranks has died, and the ranks with it")


def _can_signal(kill: Callable[[int, int], None], pid: int, number: int) -> bool:
    try:
        kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
