"""A node's side of the rendezvous: joining, heartbeats, and hearing from the coordinator."""

import math
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from typing import Any

import msgspec

from oarlock import __version__
from oarlock.config.address import join_endpoint
from oarlock.config.tables import show
from oarlock.launch import mailbox, protocol
from oarlock.launch.coordinator import Coordinator, OpenStore, node_lost, silence
from oarlock.launch.node import Node
from oarlock.launch.protocol import Command, FromNode, KeepAlive, Notice, Start, Stop, Update
from oarlock.monitor.report import Kind, Report
from oarlock.system import network

_BETWEEN_NOTICES = 5.0


class RendezvousClient:
    """In node 0 it holds the coordinator, and calls it directly. A cluster of one needs no mailbox.

    `on_command` gets all that the coordinator says but its heartbeats, and a `Stop` if that is lost.
    """

    def __init__(self, node: Node, on_command: Callable[[Command], object], open_store: OpenStore) -> None:
        loop, rendezvous = node.loop, node.rendezvous
        self._node, self._loop, self._rendezvous = node, loop, rendezvous
        self._on_command, self._open_store = on_command, open_store
        self._name = os.urandom(8).hex()
        self.address = join_endpoint(rendezvous.host, rendezvous.port)
        self._endpoint = mailbox.Endpoint(rendezvous) if rendezvous.port else None
        self.serves_endpoint = bool(self._endpoint and self._endpoint.listener)
        self._mailbox: mailbox.Mailbox | None = None
        self._coordinator: Coordinator | None = None
        self._start: Start | None = None
        self._missed_heartbeats: int | None = None
        """None until the coordinator has first been heard."""
        self._is_connected = self._has_left = False
        other = "the node that serves the rendezvous" if rendezvous.node_rank is None else "node 0"
        self._waiting_for = self._awaited_first = "its own store to start" if self.serves_endpoint else other
        self._last_notice = ("", -math.inf)
        loop.after(rendezvous.keep_alive_interval, self._keep_alive)

    @property
    def waiting_for(self) -> str:
        return (self._coordinator and self._coordinator.waiting_for()) or self._waiting_for

    def connect(self) -> None:
        if self._endpoint is None:
            self._join(is_coordinator=True)
        elif not self._has_left:
            self._mailbox = mailbox.Mailbox(self._node, self._endpoint, self._name, self._on_event)

    def send(self, message: FromNode) -> None:
        if coordinator := self._coordinator:
            self._loop.after(0, lambda: coordinator.receive(self._name, message))
        elif self._mailbox and self._is_connected:
            if isinstance(message, Update):
                message = protocol.convert_ranks(message, protocol.pack)
            self._mailbox.post(protocol.COORDINATOR, protocol.Envelope(self._name, message))

    def leave(self, why: str = "", *, is_orderly: bool = False) -> None:
        if not self._has_left:
            self._has_left = True
            self.send(protocol.Leave(why, is_orderly))

    def close(self) -> None:
        """The coordinator stays until the others have heard the outcome, for the store may end with it."""
        self.leave("failed")
        if self._mailbox:
            if coordinator := self._coordinator:
                self._loop.run_until(lambda: not coordinator.nodes, self._rendezvous.close_timeout)
            self._mailbox.close(flush_for=1.0 if self._is_connected else 0.0)
        if self._endpoint:
            self._endpoint.close()

    def _on_event(self, event: mailbox.Event) -> None:
        if isinstance(event, mailbox.Mail):
            self._on_mail(event.text)
        elif isinstance(event, mailbox.Connected):
            if event.is_guest:
                other = f"{self.address} is served for another job, with another --rdzv-id or --rdzv-backend"
                self._on_command(Notice(f"{other}; this one meets there too"))
            self._is_connected, self._waiting_for = True, self._awaited_first
            self._join(event.is_coordinator)
        elif isinstance(event, mailbox.Unreachable):
            self._waiting_for = f"{self._awaited_first} ({event.why})"
        elif self._missed_heartbeats is None and not self._coordinator and self._mailbox:
            # It was the store of an earlier job, which was just ending.
            self._is_connected = False
            self._mailbox.close()
            self._loop.after(0.2, self.connect)
        else:
            self._lose_coordinator("signal", "was killed: its connection has closed")

    def _on_mail(self, text: str) -> None:
        mail: Any = None
        # Anyone who can reach the store can write to it.
        with suppress(msgspec.DecodeError, RecursionError):
            mail = msgspec.json.decode(text, type=protocol.Envelope if self._coordinator else Command)
        if self._coordinator and mail:
            if isinstance(mail.message, Update):
                mail.message = protocol.convert_ranks(mail.message, protocol.unpack)
            self._coordinator.receive(mail.sender, mail.message)
        elif mail:
            self._receive(mail)

    def _join(self, is_coordinator: bool) -> None:
        rendezvous, job = self._rendezvous, self._node.job
        agreed = {
            "Oarlock's version": __version__,
            "--nnodes": rendezvous.node_range,
            "--rdzv-id": rendezvous.run_id,
            "--max-restarts": str(job.max_restarts),
            "--collectives": job.env.get("OARLOCK_COLLECTIVES") or "auto",
            "--rdzv-conf keep_alive_interval": f"{rendezvous.keep_alive_interval:g}",
        }
        for key, value in self._node.config.settings().items():
            if not key.startswith("data.collective_"):
                agreed[f"parallel.{key}"] = show(value)
        address = (
            network.address_towards(rendezvous.local_addr or rendezvous.host) if self._endpoint else None
        )
        host, timeouts = socket.gethostname(), list(astuple(job.timeouts))
        join = protocol.Join(
            host, job.nproc, rendezvous.node_rank, rendezvous.host, address, agreed, timeouts
        )
        if is_coordinator:
            self._coordinator = Coordinator(
                self._loop, rendezvous, self._node.config, job.max_restarts, self._deliver, self._open_store
            )
            # At once, before any mail that is waiting: the first to join gets rank 0, and serves the store.
            self._coordinator.receive(self._name, join)
        else:
            self.send(join)

    def _deliver(self, name: str, command: Command) -> None:
        if name == self._name:
            self._loop.after(0, lambda: self._receive(command))
        elif self._mailbox:
            self._mailbox.post(name, command)

    def _receive(self, command: Command) -> None:
        if self._has_left:
            return
        self._missed_heartbeats = 0
        if isinstance(command, KeepAlive):
            self._waiting_for = command.waiting_for
            return
        if isinstance(command, Start):
            self._start, self._waiting_for = command, ""
        elif isinstance(command, protocol.Refusal) or (isinstance(command, Stop) and not command.restart):
            self.leave()
        self._on_command(command)

    def _lose_coordinator(self, kind: Kind, why: str) -> None:
        if self._coordinator:
            report = Report(kind, [], f"the store at {self.address}, where the nodes meet, has closed")
        elif start := self._start:
            report = node_lost(kind, 0, start.first_host, range(start.first_nproc), why)
        else:
            report = Report(kind, [], f"the launcher at {self.address}, where the nodes meet, {why}")
        self._coordinator, self._is_connected = None, False
        self._receive(Stop(report))

    def _keep_alive(self) -> None:
        self._loop.after(self._rendezvous.keep_alive_interval, self._keep_alive)
        self._node.server.resume()
        if self._has_left:
            return
        self.send(KeepAlive())
        if self._missed_heartbeats is not None and not self._coordinator:
            self._missed_heartbeats += 1
            if self._missed_heartbeats > self._rendezvous.keep_alive_max_attempt:
                return self._lose_coordinator("timeout", silence(self._rendezvous))
        told, told_at = self._last_notice
        # Until the mailbox has connected or failed to, it is this launcher that is not ready.
        is_new = self._waiting_for not in ("", told, self._awaited_first)
        if is_new and self._loop.clock() - told_at > _BETWEEN_NOTICES:
            self._last_notice = self._waiting_for, self._loop.clock()
            self._on_command(Notice(f"waiting at {self.address} for {self._waiting_for}"))
