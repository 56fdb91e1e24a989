"""The launcher's own stdout and stderr, shared among the ranks."""

import os
import queue
import select
import threading
from collections.abc import Callable
from functools import partial

from oarlock.launch.loop import Loop
from oarlock.launch.output.lines import Lines

_MAX_BACKLOG = 64
_SHOW_AFTER = 0.05
_ERASE_LINE = b"\r\x1b[K"


class Writer:
    """Writes from a thread, so that a slow reader holds up neither signals nor heartbeats."""

    def __init__(self) -> None:
        self.is_broken = False
        """The reader has gone, as `head` does."""
        self._queue: queue.SimpleQueue[tuple[int, bytes] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="oarlock-output", daemon=True)
        self._thread.start()

    @property
    def is_full(self) -> bool:
        return self._queue.qsize() > _MAX_BACKLOG

    def write(self, fd: int, data: bytes) -> None:
        if data:
            self._queue.put((fd, data))

    def finish(self, timeout: float | None) -> None:
        self._queue.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        while item := self._queue.get():
            fd, rest = item[0], memoryview(item[1])
            while rest:
                try:
                    rest = rest[os.write(fd, rest) :]
                except BlockingIOError:
                    select.select([], [fd], [])
                except OSError as error:
                    # A full disk or a closed terminal is no reason to end the training.
                    self.is_broken |= isinstance(error, BrokenPipeError)
                    break


class Terminal:
    """Shows one unfinished line, such as a progress bar or a prompt, below the finished ones."""

    def __init__(self, loop: Loop, write: Callable[[int, bytes], None]) -> None:
        self._loop, self._write = loop, write
        self._owner: tuple[int, Lines] | None = None
        self._shown = 0
        self._is_due: set[Lines] = set()

    def feed(self, fd: int, lines: Lines, data: bytes) -> None:
        if self._owner == (fd, lines) and (b"\n" in data or not data):
            # The owner finishes its line in place, after whatever the user has typed there.
            head, _, data = data.partition(b"\n")
            lines.unfinished += head
            self._show(fd, lines)
            self._write(fd, b"\n")
            self._owner = None
            lines.unfinished.clear()
            if not data:
                return
        self.print(fd, lines.feed(data))
        if lines.unfinished and lines not in self._is_due:
            # `print` writes a line's text and its end separately, so wait a moment for the end.
            self._is_due.add(lines)
            self._loop.after(_SHOW_AFTER, partial(self._show_due, fd, lines))

    def print(self, fd: int, text: bytes) -> None:
        """Puts whole lines above the unfinished one."""
        if not text:
            return
        owner = self._owner
        self._erase()
        self._write(fd, text)
        if owner:
            self._show(*owner)

    def _show_due(self, fd: int, lines: Lines) -> None:
        self._is_due.discard(lines)
        if lines.unfinished:
            self._show(fd, lines)

    def _show(self, fd: int, lines: Lines) -> None:
        text = bytes(lines.unfinished)
        if self._owner == (fd, lines):
            # From the last byte shown, which may be a return that has not had its prefix.
            is_after_return = text[: self._shown].endswith(b"\r")
            new = lines.labelled(text[self._shown - is_after_return :])[len(lines.prefix) :]
        else:
            self._erase()
            new = lines.labelled(text)
        self._write(fd, new)
        # Only a bar's last drawing is needed to draw it again.
        del lines.unfinished[: max(0, text.rstrip(b"\r").rfind(b"\r"))]
        self._owner, self._shown = (fd, lines), len(lines.unfinished)

    def _erase(self) -> None:
        if self._owner:
            self._write(self._owner[0], _ERASE_LINE)
            self._owner = None
