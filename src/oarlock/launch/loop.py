"""A small event loop. asyncio's cannot run inside a notebook's own loop, and takes 40 ms to import."""

import contextlib
import heapq
import itertools
import math
import selectors
import socket
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

Incoming = TypeVar("Incoming")


class Timer:
    def __init__(self, callback: Callable[[], object] | None = None) -> None:
        self.callback = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.PollSelector()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._prune_at = 64

    def watch(self, fd: int, callback: Callable[[], object]) -> None:
        """Calls back whenever the descriptor can be read."""
        self._selector.register(fd, selectors.EVENT_READ, callback)

    def forget(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def after(self, seconds: float, callback: Callable[[], object]) -> Timer:
        if len(self._timers) > self._prune_at:
            # A cancelled timer stays until it is due, which may be years away.
            self._timers = sorted(entry for entry in self._timers if entry[2].callback)
            self._prune_at = 2 * len(self._timers) + 64
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def run_until(self, done: Callable[[], object], timeout: float = math.inf) -> bool:
        """Returns whether `done()` came true in time."""
        deadline = time.monotonic() + timeout
        while not done():
            now = time.monotonic()
            if now >= deadline:
                return False
            wake = min(deadline, now + 3600, self._timers[0][0] if self._timers else math.inf)
            # Input first: a timer that judges silence must not run before what has already arrived is read.
            for key, _ in self._selector.select(max(0.0, wake - now)):
                if self._selector.get_map().get(key.fd) is key:
                    key.data()
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                if callback := heapq.heappop(self._timers)[2].callback:
                    callback()
        return True


def encode(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"


class Channel(Generic[Incoming]):
    """Messages to and from another process of this host, as lines of JSON. Never blocks."""

    def __init__(
        self,
        loop: Loop,
        connection: socket.socket,
        incoming: Any,
        on_message: Callable[[Incoming], object],
        on_close: Callable[[], object] = lambda: None,
    ) -> None:
        self._loop, self._connection = loop, connection
        self._decoder = msgspec.json.Decoder(incoming)
        self._on_message, self._on_close = on_message, on_close
        self._received, self._unsent = b"", bytearray()
        self.is_open = True
        connection.setblocking(False)
        loop.watch(connection.fileno(), self.read)

    def send(self, message: object) -> None:
        was_idle = not self._unsent
        self._unsent += encode(message)
        if was_idle:
            self._flush()

    def read(self) -> None:
        """Handles all that has arrived."""
        while self.is_open:
            try:
                data = self._connection.recv(1 << 16)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self.close()
                self._on_close()
                return
            *lines, self._received = (self._received + data).split(b"\n")
            for line in lines:
                self._on_message(self._decoder.decode(line))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.forget(self._connection.fileno())
            hang_up(self._connection)

    def close_with_unread(self) -> list[Incoming]:
        """What the other end has sent is returned, and what it sends from now on fails."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RD)
            while data := self._connection.recv(1 << 16):
                self._received += data
        self.close()
        *lines, self._received = self._received.split(b"\n")
        return [self._decoder.decode(line) for line in lines]

    def _flush(self) -> None:
        try:
            del self._unsent[: self._connection.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        if self._unsent:
            self._loop.after(0.01, self._flush)


def hang_up(connection: socket.socket) -> None:
    """Closes so that the other end notices, even if a fork of this process holds a copy."""
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
