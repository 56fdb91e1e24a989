"""How `oarlock status` finds running jobs: each agent listens on a socket in the user's own folder."""

import os
import socket
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from oarlock.launch.job import Assignment
from oarlock.launch.loop import encode
from oarlock.launch.node import Node
from oarlock.launch.worker_group import WorkerGroup
from oarlock.monitor.stacks import printable
from oarlock.monitor.state import RankState


class JobStatus(msgspec.Struct):
    pid: int
    title: str
    seconds: float
    assignment: Assignment
    states: list[RankState]


def _folder() -> Path:
    """Not under TMPDIR, which schedulers set for each job."""
    folder = Path(f"/tmp/oarlock-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is not this user's private folder")
    return folder


class StatusServer:
    """Answers each connection with one `JobStatus`. A job that cannot listen runs all the same."""

    def __init__(self, node: Node) -> None:
        self._loop, self._title = node.loop, printable(" ".join(node.job.title))
        self.group: WorkerGroup | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        self._path: Path | None = None
        with suppress(OSError):
            path = _folder() / f"{os.getpid()}-{os.urandom(4).hex()}"
            self._listener.bind(str(path))
            self._listener.listen()
            # Only now does it get the name that `running_jobs` looks for, and removes if nobody listens.
            self._path = path.rename(path.with_suffix(".job"))
            node.loop.watch(self._listener.fileno(), self._accept)

    def close(self) -> None:
        if self._path:
            self._loop.forget(self._listener.fileno())
            self._path.unlink(missing_ok=True)
        self._listener.close()

    def _accept(self) -> None:
        asker = self._listener.accept()[0]
        if (group := self.group) is None:
            return asker.close()

        def reply(states: list[RankState]) -> None:
            seconds = self._loop.clock() - group.started_at
            status = JobStatus(os.getpid(), self._title, seconds, group.assignment, states)
            threading.Thread(target=_send, args=(asker, encode(status)), daemon=True).start()

        group.request_stacks(True, reply)


def _send(connection: socket.socket, data: bytes) -> None:
    with connection, suppress(OSError):
        connection.sendall(data)


def running_jobs() -> Iterator[JobStatus | int]:
    """Each job's status, or only the process id of a launcher that does not answer."""
    for path in sorted(_folder().glob("*.job")):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(5)
            try:
                connection.connect(str(path))
                with connection.makefile("rb") as file:
                    answer = file.readline()
            except ConnectionRefusedError:
                path.unlink(missing_ok=True)
            except TimeoutError:
                yield int(path.name.partition("-")[0])
            except OSError:
                continue  # It has just ended.
            else:
                with suppress(msgspec.DecodeError):
                    yield msgspec.json.decode(answer, type=JobStatus)
