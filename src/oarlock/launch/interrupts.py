"""Signals to the launcher. Handlers only wake the loop, which does the rest."""

import os
import signal
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from oarlock.launch.loop import Loop


class Interrupts:
    """The signals that have asked the launcher to stop. It hears none outside `handling`."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.first: int | None = None
        self.is_urgent = False
        """Ctrl-C was pressed when the job was already stopping."""

    @contextmanager
    def handling(self, numbers: Iterable[int], on_first: Callable[[int], object]) -> Iterator[None]:
        # Under nohup, SIGHUP arrives ignored and stays so.
        wanted = {n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN}
        if os.getpid() == 1:
            wanted.add(signal.SIGCHLD)
        woken, waker = socket.socketpair()
        with woken, waker:
            waker.setblocking(False)
            signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
            previous = {number: signal.signal(number, lambda *_: None) for number in wanted}
            self.loop.watch(woken.fileno(), lambda: self._take(woken.recv(4096), on_first))
            try:
                yield
            finally:
                self.loop.forget(woken.fileno())
                signal.set_wakeup_fd(-1)
                for number, handler in previous.items():
                    signal.signal(number, handler)

    def _take(self, numbers: bytes, on_first: Callable[[int], object]) -> None:
        for number in numbers:
            if number == signal.SIGCHLD:
                _reap_orphans()
            elif self.first is None:
                self.first = number
                on_first(number)
            elif number == signal.SIGINT:
                self.is_urgent = True


def _reap_orphans() -> None:
    """The first process of a container inherits every orphan in it."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
