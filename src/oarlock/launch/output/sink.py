"""What the agent hands the ranks' output to."""

import os
import queue
import select
import threading
from collections.abc import Callable
from typing import Literal

from oarlock.launch.job import Assignment
from oarlock.monitor.report import Report
from oarlock.monitor.state import States

StdStream = Literal["stdout", "stderr"]
STD_STREAMS: tuple[StdStream, ...] = ("stdout", "stderr")


class Sink:
    """Subclasses define `write` and `notice`. Every method is called from the agent's thread."""

    def write(self, local_rank: int, stream: StdStream, data: bytes) -> None:
        """Takes bytes as they come, not in lines; and no bytes, once, at the stream's end."""
        raise NotImplementedError

    def notice(self, text: str) -> None:
        """Takes a message of the launcher's own."""
        raise NotImplementedError

    def begin_attempt(self, assignment: Assignment) -> None:
        pass

    def end_attempt(self, states: States, report: Report | None) -> None:
        pass

    def open(self, local_rank: int, stream: StdStream) -> tuple[int, int]:
        """The end to read from, and the end for the rank to write to."""
        return os.pipe()

    def environment(self, local_rank: int) -> dict[str, str]:
        return {}

    @property
    def is_full(self) -> bool:
        """While this is true the ranks' output is not read, so that they wait and the agent does not."""
        return False


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


class WriterThread:
    """Runs calls in order, so that a slow reader or disk holds up neither signals nor heartbeats."""

    def __init__(self, on_error: Callable[[OSError], object]) -> None:
        self._on_error = on_error
        self._queue: queue.SimpleQueue[tuple[Callable[..., object], tuple[object, ...]] | None] = (
            queue.SimpleQueue()
        )
        self._thread = threading.Thread(target=self._run, name="oarlock-output", daemon=True)
        self._thread.start()

    @property
    def is_full(self) -> bool:
        return self._queue.qsize() > 64

    def submit(self, call: Callable[..., object], *args: object) -> None:
        self._queue.put((call, args))

    def finish(self, timeout: float | None) -> None:
        self._queue.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        while item := self._queue.get():
            try:
                item[0](*item[1])
            except OSError as error:
                self._on_error(error)
