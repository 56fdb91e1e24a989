"""One launcher's part in a job of several nodes: joining, heartbeats, and hearing from the coordinator."""

import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from oarlock import __version__
from oarlock.config import ParallelConfig
from oarlock.config.address import join_endpoint
from oarlock.config.tables import show
from oarlock.launch.cluster.coordinator import Coordinator, node_lost, silence
from oarlock.launch.cluster.link import Connected, Event, Link, Lost, Mail, MeetingPlace
from oarlock.launch.cluster.packing import packed
from oarlock.launch.cluster.protocol import (
    COORDINATOR,
    Beat,
    FromNode,
    Join,
    Leave,
    Letter,
    Over,
    Refusal,
    Start,
    ToNode,
)
from oarlock.launch.cluster.settings import Rendezvous
from oarlock.launch.job import Job
from oarlock.launch.loop import Loop
from oarlock.launch.messages import Notice, Update
from oarlock.launch.process.client import ForkServer
from oarlock.monitor.blame import Kind, Report
from oarlock.system import network

_BETWEEN_NOTICES = 5.0


class Membership:
    """Binds the meeting place at once, if it is this node's to serve. Does the rest after `connect`.

    `on_message` gets all that the coordinator says but its beats, and an `Over` if the coordinator is lost.
    """

    def __init__(
        self,
        loop: Loop,
        rendezvous: Rendezvous,
        config: ParallelConfig,
        job: Job,
        on_message: Callable[[ToNode], object],
        open_store: Callable[[], tuple[str | None, int]],
    ) -> None:
        self._loop, self._rendezvous, self._config, self._job = loop, rendezvous, config, job
        self._on_message, self._open_store = on_message, open_store
        self._name = os.urandom(8).hex()
        self.endpoint = join_endpoint(rendezvous.host, rendezvous.port)
        self._place = MeetingPlace(rendezvous, _should_host(rendezvous))
        self._link: Link | None = None
        self._coordinator: Coordinator | None = None
        self._start: Start | None = None
        self._missed_beats: int | None = None
        """None until the coordinator has first been heard."""
        self._is_connected = self._is_finished = False
        self._waiting_for = self._coordinator_title
        self._last_notice = ("", -math.inf)

    @property
    def is_host(self) -> bool:
        return self._place.listener is not None

    @property
    def waiting_for(self) -> str:
        return (self._coordinator and self._coordinator.waiting_for()) or self._waiting_for

    @property
    def _coordinator_title(self) -> str:
        if self.is_host:
            return "its own store to start"
        return "the node that serves the rendezvous" if self._rendezvous.node_rank is None else "node 0"

    def connect(self, server: ForkServer) -> None:
        self._server = server
        self._dial()
        self._loop.after(self._rendezvous.keep_alive_interval, self._tick)

    def send(self, message: FromNode) -> None:
        letter = Letter(self._name, packed(message) if isinstance(message, Update) else message)
        if coordinator := self._coordinator:
            self._loop.after(0, lambda: coordinator.hear(letter))
        elif self._link and self._is_connected:
            self._link.post(COORDINATOR, letter)

    def leave(self, why: str = "", *, is_orderly: bool = False) -> None:
        if not self._is_finished:
            self._is_finished = True
            self.send(Leave(why, is_orderly))

    def disconnect(self) -> None:
        """The coordinator stays until the others have heard its last word, for the store may end with it."""
        self.leave("failed")
        if coordinator := self._coordinator:
            self._loop.run_until(lambda: coordinator.is_deserted, self._rendezvous.close_timeout)
        if self._link:
            self._link.close(flush_for=1.0 if self._is_connected else 0.0)

    def close(self) -> None:
        self._place.close()

    def _dial(self) -> None:
        if not self._is_finished:
            listener = self._place.listener
            self._link = Link(
                self._server, self._loop, self._rendezvous, self._name, listener, self._on_event
            )

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Mail):
            # Anyone who can reach the store can write to it.
            with suppress(msgspec.DecodeError):
                if self._coordinator:
                    self._coordinator.hear(msgspec.json.decode(event.text, type=Letter))
                else:
                    self._receive(msgspec.json.decode(event.text, type=ToNode))
        elif isinstance(event, Connected):
            self._join(event)
        elif isinstance(event, Lost):
            self._on_lost()
        else:
            self._waiting_for = f"{self._coordinator_title} ({event.why})"

    def _join(self, connected: Connected) -> None:
        rendezvous, job = self._rendezvous, self._job
        self._is_connected = True
        self._waiting_for = self._coordinator_title
        if connected.is_coordinator:
            self._coordinator = Coordinator(
                self._loop, rendezvous, self._config, job.max_restarts, self._deliver, self._open_store
            )
        if not connected.is_own_store:
            other = f"{self.endpoint} is served for another job, with another --rdzv-id or --rdzv-backend"
            self._on_message(Notice(f"{other}; this one meets there too"))
        agreed = {
            "Oarlock's version": __version__,
            "--nnodes": rendezvous.node_range,
            "--rdzv-id": rendezvous.run_id,
            "--max-restarts": str(job.max_restarts),
            "--collectives": job.env.get("OARLOCK_COLLECTIVES") or "auto",
            "--rdzv-conf keep_alive_interval": f"{rendezvous.keep_alive_interval:g}",
        }
        for key, value in self._config.settings().items():
            if not key.startswith("data.collective_"):
                agreed[f"parallel.{key}"] = show(value)
        address = network.address_towards(rendezvous.local_addr or rendezvous.host)
        stall_after, wait = (
            min(job.limits.stall_after, 1e9),
            job.limits.wait if job.limits.wait < math.inf else None,
        )
        host = socket.gethostname()
        join = Join(
            host, job.nproc, rendezvous.node_rank, rendezvous.host, address, agreed, stall_after, wait
        )
        if self._coordinator:
            # At once, before any mail that is waiting: the first to join gets rank 0, and serves the store.
            self._coordinator.hear(Letter(self._name, join))
        else:
            self.send(join)

    def _deliver(self, name: str, message: ToNode) -> None:
        if name == self._name:
            self._loop.after(0, lambda: self._receive(message))
        elif self._link:
            self._link.post(name, message)

    def _receive(self, message: ToNode) -> None:
        if self._is_finished:
            return
        self._missed_beats = 0
        if isinstance(message, Beat):
            self._waiting_for = message.waiting_for
            return
        if isinstance(message, Start):
            self._start, self._waiting_for = message, ""
        elif isinstance(message, Refusal) or (isinstance(message, Over) and not message.sequel):
            self.leave()
        self._on_message(message)

    def _on_lost(self) -> None:
        self._is_connected = False
        if self._missed_beats is None and not self._coordinator and self._link:
            # It was the store of an earlier job, which was just ending.
            self._link.close()
            self._loop.after(0.2, self._dial)
        else:
            self._lose_coordinator("signal", "was killed: its connection has closed")

    def _lose_coordinator(self, kind: Kind, why: str) -> None:
        self._is_connected = False
        start = self._start
        if self._coordinator:
            report = Report(kind, [], f"the store at {self.endpoint}, where the nodes meet, has closed")
        elif start:
            report = node_lost(kind, 0, start.first_host, range(start.first_nproc), why)
        else:
            report = Report(kind, [], f"the launcher at {self.endpoint}, where the nodes meet, {why}")
        self._coordinator = None
        self._receive(Over(report))

    def _tick(self) -> None:
        if self._is_finished:
            return
        self._loop.after(self._rendezvous.keep_alive_interval, self._tick)
        self.send(Beat())
        if self._missed_beats is not None and not self._coordinator:
            self._missed_beats += 1
            if self._missed_beats > self._rendezvous.keep_alive_max_attempt:
                self._lose_coordinator("timeout", silence(self._rendezvous))
                return
        told, told_at = self._last_notice
        # Until the store's client has news, it is this launcher that is not ready.
        is_news = self._waiting_for not in ("", told, self._coordinator_title)
        if is_news and time.monotonic() - told_at > _BETWEEN_NOTICES:
            self._last_notice = self._waiting_for, time.monotonic()
            self._on_message(Notice(f"waiting at {self.endpoint} for {self._waiting_for}"))


def _should_host(rendezvous: Rendezvous) -> bool:
    if rendezvous.node_rank is not None:
        return rendezvous.node_rank == 0
    return network.is_this_host(rendezvous.host) if rendezvous.is_host is None else rendezvous.is_host
