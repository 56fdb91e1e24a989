"""A launcher's connection to the others: mailboxes that are queues in a c10d store.

The store's client is in a fork of the fork server. So the launcher needs no torch, and a cut network, which
blocks the client for good, cannot block the launcher.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import msgspec

from oarlock.launch.cluster.protocol import COORDINATOR, Leave, Letter
from oarlock.launch.cluster.settings import Rendezvous
from oarlock.launch.loop import Channel, Loop, encode
from oarlock.launch.messages import Message
from oarlock.launch.process.client import ForkServer
from oarlock.launch.store import host_store, ignore_job_signals, listen, listen_or_refuse, start_helper
from oarlock.system.dns import without_dns
from oarlock.system.network import every_interface

if TYPE_CHECKING:
    from torch.distributed import Store

_SERVED_FOR = "oarlock/served-for"
_FOR_EVER = timedelta(days=24)  # The most that c10d can wait at a time.


class Unreachable(Message):
    why: str


class Connected(Message):
    is_coordinator: bool
    is_own_store: bool
    """The store is served by a launcher of this job, and not of another that shares the endpoint."""


class Mail(Message):
    text: str


class Lost(Message):
    pass


Event = Unreachable | Connected | Mail | Lost


class MeetingPlace:
    """The listening socket of the launchers' store, if this is the node to serve it."""

    def __init__(self, rendezvous: Rendezvous, should_host: bool) -> None:
        self.listener: socket.socket | None = None
        self._claim = socket.socket(socket.AF_UNIX)
        if not should_host:
            return
        address = every_interface(rendezvous.host)
        flag = "--rdzv-endpoint" if rendezvous.node_rank is None else "--master-port"
        with suppress(OSError):
            if sys.platform == "linux":
                # Tells another launcher on this host, which may rightly hold the port, from a stranger.
                self._claim.bind(f"\0oarlock-meeting-{rendezvous.port}")
                self.listener = listen_or_refuse(address, rendezvous.port, flag)
            else:
                self.listener = listen(address, rendezvous.port)

    def close(self) -> None:
        if self.listener:
            self.listener.close()
        self._claim.close()


class Link:
    def __init__(
        self,
        server: ForkServer,
        loop: Loop,
        rendezvous: Rendezvous,
        name: str,
        listener: socket.socket | None,
        on_event: Callable[[Event], object],
    ) -> None:
        self._loop = loop
        ours, theirs = socket.socketpair()
        self._channel: Channel[Event] = Channel(loop, ours, Event, on_event, lambda: on_event(Lost()))
        with theirs:
            fds = [theirs.fileno(), *([listener.fileno()] if listener else [])]
            self._process = start_helper(server, loop, partial(_run, rendezvous, name), fds)

    def post(self, mailbox: str, message: object) -> None:
        self._channel.send((mailbox, msgspec.json.encode(message).decode()))

    def close(self, flush_for: float = 0.0) -> None:
        if flush_for:
            self._channel.send(("", ""))
            self._loop.run_until(lambda: not self._channel.is_open, flush_for)
        self._channel.close()
        self._process.close()


def _run(rendezvous: Rendezvous, name: str, channel: int, listener: int | None = None) -> NoReturn:
    ignore_job_signals()
    try:
        _Relay(rendezvous, name, socket.socket(fileno=channel)).run(listener)
    finally:
        os._exit(0)


@dataclass
class _Relay:
    rendezvous: Rendezvous
    name: str
    launcher: socket.socket

    def run(self, listener: int | None) -> None:
        # Static nodes need no id to find each other, so they can be told if their ids differ.
        job = "static" if self.rendezvous.node_rank is not None else f"c10d/{self.rendezvous.run_id}"
        if listener is not None:
            served = host_store(listener)
            served.set(_SERVED_FOR, f"{self.name} {job}")
        store = self._connect()
        is_coordinator, is_own_store = self._elect(store, job)
        inbox = self._connect()
        inbox.set_timeout(_FOR_EVER)
        self._tell(Connected(is_coordinator, is_own_store))
        mailbox = f"oarlock/{job}/{COORDINATOR if is_coordinator else self.name}"
        threading.Thread(target=self._receive, args=(inbox, mailbox), daemon=True).start()
        if not self._forward(store, job):
            will = Letter(self.name, Leave("was killed"))
            store.queue_push(f"oarlock/{job}/{COORDINATOR}", msgspec.json.encode(will))
        if is_coordinator and not is_own_store:
            store.delete_key(f"oarlock/{job}/candidates")  # The store may see this job again.
        store.check([_SERVED_FOR])  # Its answer shows that all before it has arrived.

    def _forward(self, store: "Store", job: str) -> bool:
        """Posts the launcher's letters. Returns whether it said goodbye."""
        with suppress(ConnectionError, msgspec.DecodeError):
            for line in self.launcher.makefile("rb"):
                recipient, text = msgspec.json.decode(line, type=tuple[str, str])
                if not recipient:
                    return True
                store.queue_push(f"oarlock/{job}/{recipient}", text)
        return False

    def _connect(self) -> "Store":
        from torch.distributed import TCPStore

        address = self.rendezvous.host, self.rendezvous.port
        told, pause = "", 0.05
        while True:
            try:
                # c10d's own retries back off to many seconds, and do not say what went wrong.
                with socket.create_connection(address, timeout=3) as probe:
                    host, port = probe.getpeername()[:2]
                with without_dns(host):
                    return TCPStore(host, port, is_master=False, timeout=timedelta(seconds=30))
            except (OSError, RuntimeError) as error:
                why = (
                    (error.strerror or "no answer").lower()
                    if isinstance(error, OSError)
                    else "not a c10d store"
                )
                if why != told:
                    self._tell(Unreachable(told := why))
                time.sleep(pause := min(pause * 1.5, 0.5))

    def _elect(self, store: "Store", job: str) -> tuple[bool, bool]:
        """The node that serves the store coordinates. In another job's store, the first to ask does."""
        with suppress(RuntimeError):
            store.wait([_SERVED_FOR], timedelta(seconds=2))
        host, _, its_job = (store.get(_SERVED_FOR).decode() if store.check([_SERVED_FOR]) else "").partition(
            " "
        )
        is_own_store = its_job == job
        may_stand = host == self.name if is_own_store else not self.rendezvous.node_rank
        # The host asks too: if it was slow to name itself, another node has taken the store for a stranger's.
        return may_stand and store.add(f"oarlock/{job}/candidates", 1) == 1, is_own_store

    def _receive(self, inbox: "Store", mailbox: str) -> NoReturn:
        from torch.distributed import DistStoreError

        try:
            while True:
                # The error is a timeout. A lost connection is a DistNetworkError.
                with suppress(DistStoreError):
                    mail = Mail(inbox.queue_pop(mailbox).decode(errors="replace"))
                    with suppress(OSError):
                        self._tell(mail)
        finally:
            os._exit(0)

    def _tell(self, event: Event) -> None:
        self.launcher.sendall(encode(event))
