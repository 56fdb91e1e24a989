"""How launchers reach each other: each has a queue in a c10d store.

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
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import msgspec

from oarlock.errors import ConfigError
from oarlock.launch.loop import Connection, encode
from oarlock.launch.node import Node
from oarlock.launch.protocol import COORDINATOR, Envelope, Leave, Message, Rendezvous
from oarlock.launch.store import host_store, ignore_job_signals, listen
from oarlock.system import network
from oarlock.system.dns import without_dns
from oarlock.system.process import die_with_parent

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_SERVED_FOR = "oarlock/served-for"
_FOR_EVER = timedelta(days=24)  # The most that c10d can wait at a time.


class Unreachable(Message):
    why: str


class Connected(Message):
    is_coordinator: bool
    is_guest: bool
    """The endpoint is served for another job."""


class Mail(Message):
    text: str


Event = Unreachable | Connected | Mail | None
"""None when the connection is lost."""


class Endpoint:
    """Has the listening socket of the launchers' store, if this is the node to serve it."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.listener: socket.socket | None = None
        self._claim = socket.socket(socket.AF_UNIX)
        if not _may_serve(rendezvous):
            return
        flag = "--rdzv-endpoint" if rendezvous.node_rank is None else "--master-port"
        # On Linux the claim tells another launcher on this host, which may hold the port, from a stranger.
        with suppress(OSError if sys.platform == "linux" else ConfigError):
            if sys.platform == "linux":
                self._claim.bind(f"\0oarlock-endpoint-{rendezvous.port}")
            self.listener = listen(network.every_interface(rendezvous.host), rendezvous.port, flag)

    def close(self) -> None:
        if self.listener:
            self.listener.close()
        self._claim.close()


def _may_serve(rendezvous: Rendezvous) -> bool:
    if rendezvous.node_rank is not None:
        return rendezvous.node_rank == 0
    return network.is_this_host(rendezvous.host) if rendezvous.is_host is None else rendezvous.is_host


class Mailbox:
    def __init__(
        self, node: Node, endpoint: Endpoint, name: str, on_event: Callable[[Event], object]
    ) -> None:
        loop = self._loop = node.loop
        ours, theirs = socket.socketpair()
        self._connection: Connection[Event] = Connection(loop, ours, Event, on_event, lambda: on_event(None))
        with theirs:
            fds = [theirs.fileno(), *([endpoint.listener.fileno()] if endpoint.listener else [])]
            self._process = node.server.start_helper(loop, partial(_run_client, node.rendezvous, name), fds)

    def post(self, recipient: str, message: object) -> None:
        self._connection.send((recipient, msgspec.json.encode(message).decode()))

    def close(self, flush_for: float = 0.0) -> None:
        if flush_for:
            self._connection.send(("", ""))
            self._loop.run_until(lambda: not self._connection.is_open, flush_for)
        self._connection.close()
        self._process.close()


def _run_client(rendezvous: Rendezvous, name: str, launcher: int, listener: int | None = None) -> NoReturn:
    ignore_job_signals()
    die_with_parent(False)  # A node that loses its fork server stays in the job. This ends with the launcher.
    try:
        _StoreClient(rendezvous, name, socket.socket(fileno=launcher)).run(listener)
    finally:
        os._exit(0)


class _StoreClient:
    def __init__(self, rendezvous: Rendezvous, name: str, launcher: socket.socket) -> None:
        self._rendezvous, self._name, self._launcher = rendezvous, name, launcher
        # Static nodes need no id to find each other, so they can be told if their ids differ.
        self._job = f"oarlock/c10d/{rendezvous.run_id}" if rendezvous.node_rank is None else "oarlock/static"
        self._as_coordinator = {_SERVED_FOR: f"{name} {self._job}"}
        self._served: list[object] = []

    def run(self, listener: int | None) -> None:
        if listener is not None:
            self._serve(listener, self._as_coordinator)
        store, connected = self._find_job()
        inbox = _connect(store.host, store.port)
        inbox.set_timeout(_FOR_EVER)
        self._launcher.sendall(encode(connected))
        queue = f"{self._job}/{COORDINATOR if connected.is_coordinator else self._name}"
        threading.Thread(target=self._receive, args=(inbox, queue), daemon=True).start()
        if not self._forward(store):
            killed = msgspec.json.encode(Envelope(self._name, Leave("was killed")))
            store.queue_push(f"{self._job}/{COORDINATOR}", killed)
        store.check([_SERVED_FOR])  # Its answer shows that all before it has arrived.

    def _serve(self, listener: int, keys: dict[str, str]) -> None:
        self._served.append(store := host_store(listener))
        for key, value in keys.items():
            store.compare_set(key, "", value)

    def _serve_endpoint_if_free(self, keys: dict[str, str]) -> bool:
        with suppress(ConfigError):
            if listener := (endpoint := Endpoint(self._rendezvous)).listener:
                self._served.append(endpoint)
                self._serve(listener.detach(), keys)
                return True
        return False

    def _find_job(self) -> tuple["TCPStore", Connected]:
        """The store with the job's queues. The node that serves it coordinates."""
        rendezvous, pause = self._rendezvous, 0.05
        while True:
            try:
                store = _connect(rendezvous.host, rendezvous.port)
                with suppress(RuntimeError):
                    store.wait([_SERVED_FOR], timedelta(seconds=2))
                # Set here only if the store is not a launcher's, or its launcher is very slow.
                server, _, job = store.compare_set(_SERVED_FOR, "", "nobody").decode().partition(" ")
                if job == self._job:
                    return store, Connected(server == self._name, is_guest=False)
                return self._meet_as_guest(store)
            except (OSError, RuntimeError) as error:
                why = (
                    (error.strerror or "no answer").lower()
                    if isinstance(error, OSError)
                    else "not a c10d store"
                )
                self._launcher.sendall(encode(Unreachable(why)))
                self._serve_endpoint_if_free(self._as_coordinator)  # Another job may have just left it.
                time.sleep(pause := min(pause * 1.5, 0.5))

    def _meet_as_guest(self, shared: "TCPStore") -> tuple["TCPStore", Connected]:
        """Another job's store may close at any time, so it holds only the address of this job's own."""
        rendezvous, key = self._rendezvous, f"{self._job}/address"
        if rendezvous.node_rank:
            shared.wait([key])
        else:
            with listen(network.every_interface(rendezvous.host), 0, "") as listener:
                # Every node has its own name for the endpoint's host.
                host = (
                    "" if network.is_this_host(rendezvous.host) else network.address_towards(rendezvous.host)
                )
                ours = f"{rendezvous.local_addr or host} {listener.getsockname()[1]}"
                if shared.compare_set(key, "", ours).decode() == ours:
                    self._serve(listener.detach(), self._as_coordinator)
        address = shared.get(key).decode()
        host, port = address.split(" ")
        try:
            store = _connect(host or rendezvous.host, int(port))
        except ConnectionRefusedError:
            if shared.get(key).decode() == address:
                shared.delete_key(key)  # Left by an earlier run of this job.
            raise
        if _may_serve(rendezvous):
            threading.Thread(target=self._inherit_endpoint, args=(key, address), daemon=True).start()
        return store, Connected(store.get(_SERVED_FOR).decode().startswith(self._name), is_guest=True)

    def _inherit_endpoint(self, key: str, address: str) -> None:
        """Serves the endpoint once the other job has ended, so that later nodes still find this one."""
        while not self._serve_endpoint_if_free({key: address, _SERVED_FOR: "nobody"}):
            time.sleep(0.2)

    def _forward(self, store: "TCPStore") -> bool:
        """Posts the launcher's mail. Returns whether it said goodbye."""
        with suppress(ConnectionError, msgspec.DecodeError):
            for line in self._launcher.makefile("rb"):
                recipient, text = msgspec.json.decode(line, type=tuple[str, str])
                if not recipient:
                    return True
                store.queue_push(f"{self._job}/{recipient}", text)
        return False

    def _receive(self, inbox: "TCPStore", queue: str) -> NoReturn:
        from torch.distributed import DistStoreError

        try:
            while True:
                # The error is a timeout. A lost connection is a DistNetworkError.
                with suppress(DistStoreError):
                    mail = Mail(inbox.queue_pop(queue).decode(errors="replace"))
                    with suppress(OSError):
                        self._launcher.sendall(encode(mail))
        finally:
            os._exit(0)


def _connect(host: str, port: int) -> "TCPStore":
    from torch.distributed import TCPStore

    # c10d's own retries back off to many seconds, and do not say what went wrong.
    with socket.create_connection((host, port), timeout=3) as probe:
        host, port = probe.getpeername()[:2]
    with without_dns(host):
        return TCPStore(host, port, is_master=False, timeout=timedelta(seconds=30))
