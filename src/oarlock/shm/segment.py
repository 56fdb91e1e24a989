"""A group's memory, and how it gets from the rank that makes it to the others.

The memory is a memfd: it has no name to find, takes no room in /dev/shm, and goes with its last
user. It travels as a descriptor over an abstract Unix socket, between processes of one user. To
receive it proves that two ranks share a host.
"""

import os
import secrets
import socket
import struct
import sys
from pathlib import Path

from oarlock.system import memfd

try:
    import fcntl

    from oarlock.shm import _core
except ImportError:
    UNAVAILABLE: str | None = (
        "its C core is missing (reinstall Oarlock with a C compiler and Python's headers at hand)"
        if sys.platform == "linux"
        else "it needs Linux"
    )
else:
    UNAVAILABLE = None

_FLOCK = struct.Struct("hhqqi4x")
_CREDENTIALS = struct.Struct("iII")


def host_id() -> str:
    """Equal in processes that can probably share memory. Only attaching proves it."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/net')} {os.geteuid()}"


def _is_our_user(connection: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    return bool(user == os.geteuid())


class FdReceiver:
    """The socket at which a rank receives a segment."""

    def __init__(self) -> None:
        self.address = f"oarlock-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen()
        self._listener.setblocking(False)

    def collect(self) -> int:
        """The descriptor that was delivered. It does not wait for one."""
        while True:
            with self._listener.accept()[0] as connection:
                if not _is_our_user(connection):
                    continue
                connection.setblocking(False)
                _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
                if not descriptors:
                    raise OSError("the segment did not arrive; this process may have too many open files")
                os.set_inheritable(descriptors[0], False)
                return descriptors[0]

    def close(self) -> None:
        self._listener.close()


class Segment:
    """One rank's hold on a group's memory. It owns `fd`."""

    def __init__(self, fd: int, rank: int, size: int) -> None:
        self._fd, self.rank, self.size = fd, rank, size
        self._exit_marks = _core.segment_bytes(size)  # where a byte a rank follows the core's part
        try:
            # The kernel drops this lock when the process ends, however it ends. A fork does not inherit
            # it, and unlike a process id it means the same in every container.
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
            self.engine = _core.Engine(fd, rank, size)
        except BaseException:
            os.close(fd)
            raise

    @classmethod
    def create(cls, size: int) -> "Segment":
        fd = memfd.create("oarlock-shm")
        try:
            os.fchmod(fd, 0o600)
            os.ftruncate(fd, _core.segment_bytes(size) + size)
        except BaseException:
            os.close(fd)
            raise
        return cls(fd, 0, size)

    def deliver(self, address: str) -> None:
        """Sends the segment to an `FdReceiver`, without waiting for its owner."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(f"\0{address}")
            if not _is_our_user(connection):
                raise PermissionError("the other rank runs as another user")
            socket.send_fds(connection, [b"\0"], [self._fd])

    def is_attached(self, rank: int) -> bool:
        """Whether another rank's process still holds the segment."""
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, rank, 1, 0)
        return bool(_FLOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_GETLK, question))[0] != fcntl.F_UNLCK)

    def mark_exit(self) -> None:
        """Lets the others tell this process's exit from a crash."""
        os.pwrite(self._fd, b"\1", self._exit_marks + self.rank)

    def has_marked_exit(self, rank: int) -> bool:
        return os.pread(self._fd, 1, self._exit_marks + rank) == b"\1"

    def close(self) -> None:
        self.engine.close()
        os.close(self._fd)
