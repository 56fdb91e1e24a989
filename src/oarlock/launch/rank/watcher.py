"""The thread in each rank that tells the supervisor where the rank is. It works while a collective blocks."""

import _thread
import os
import select
import signal
import socket
import threading
from collections.abc import Hashable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from oarlock.launch.loop import encode
from oarlock.launch.rank.collector import collector_paused
from oarlock.monitor.activity import Wait
from oarlock.monitor.sight import Sight, identity
from oarlock.monitor.state import Ending, Sighting

if TYPE_CHECKING:
    from oarlock.launch.rank.native import NativeProbe

TICK = 0.2
NOTEWORTHY_WAIT = 0.35
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGPROF)
"""Makes a rank write its stacks to its dump file. That takes no GIL, so it can crash a rank whose Python
code is running: it is a last resort."""


class News(Struct, omit_defaults=True):
    """From a rank to its supervisor. The first one says only that the watcher is there."""

    sighting: Sighting | None = None
    answers: int = 0
    """The number of the look that the supervisor asked for."""
    is_looking: bool = False
    """The watcher has got the GIL, and its answer is on the way."""
    ending: Ending | None = None
    is_last: bool = False


class Watcher:
    """Speaks when asked, and when a wait begins to last or stops lasting."""

    def __init__(self, channel: int) -> None:
        self.probe: NativeProbe | None = None
        self._channel = socket.socket(fileno=channel)
        self._pid = os.getpid()
        self._sight = Sight()
        self._lock = threading.Lock()
        self._told: Hashable = ()
        self._is_stopped = False
        self._send(News())
        # Not a `threading.Thread`, so that a script which lists or joins its threads does not meet it.
        _thread.start_new_thread(self._run, ())

    def tell_ending(self, ending: Ending) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                self._send(News(self._final_sighting() if ending.code else None, ending=ending))

    def stop(self) -> None:
        """A thread that is inside PyTorch when the interpreter shuts down aborts the process."""
        if os.getpid() == self._pid:
            with self._lock:
                self._is_stopped = True
                self._send(News(self._final_sighting(), is_last=True))

    def _run(self) -> None:
        # Signals are for the script's threads. Delivered here, one would not interrupt their system calls.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        asked = select.poll()
        asked.register(self._channel, select.POLLIN)
        while True:
            look = 0
            if asked.poll(TICK * 1000):
                try:
                    look = int(self._channel.recv(4096).split()[-1])
                except (OSError, IndexError):
                    return
            with self._lock:
                if self._is_stopped:
                    return
                if look:
                    self._send(News(is_looking=True))
                    self._told = "nothing yet"  # If this look fails, the next tick makes up for it.
                # The script's threads change what is being read. The next look will do.
                with suppress(Exception), collector_paused():
                    self._look(look)

    def _look(self, look: int) -> None:
        waits = self._waits(at_once=bool(look))
        lasting = [wait for wait in waits if wait.thread is not None and wait.seconds >= NOTEWORTHY_WAIT]
        if not (look or lasting or self._told):
            return
        sighting = self._sight.sighting(waits) if look or lasting else Sighting()
        news: Hashable = (
            sighting.blocked,
            *((identity(wait), wait.missing, wait.exact) for wait in sighting.waits),
        )
        if not sighting.waits:
            news = ()
        if look or news != self._told:
            if self.probe and (look or lasting):
                sighting.calls = self.probe.calls()
            self._told = news
            self._send(News(sighting, look))

    def _waits(self, *, at_once: bool) -> list[Wait]:
        if self.probe is None:
            return self._sight.waits([])
        waits = self._sight.waits(self.probe.waits(at_once=at_once))
        return [] if self.probe.is_renumbered else waits

    def _final_sighting(self) -> Sighting:
        with suppress(Exception):
            if self.probe:
                return Sighting(calls=self.probe.calls())
        return Sighting()

    def _send(self, news: News) -> None:
        with suppress(OSError):
            self._channel.sendall(encode(news))
