"""Runs this node's ranks, attempt after attempt, as the coordinator says."""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from oarlock.config import ParallelConfig
from oarlock.errors import ConfigError
from oarlock.launch.cluster.membership import Membership
from oarlock.launch.cluster.protocol import Over, Ready, Refusal, Start, ToNode
from oarlock.launch.cluster.settings import Rendezvous
from oarlock.launch.interrupts import Interrupts
from oarlock.launch.job import Job
from oarlock.launch.messages import Look, Notice
from oarlock.launch.output.console import Console
from oarlock.launch.process.client import ForkServer
from oarlock.launch.store import listen_or_refuse, loopback_only, serving_store
from oarlock.launch.supervisor import Supervisor
from oarlock.monitor.blame import Report
from oarlock.monitor.wording import signal_name
from oarlock.system import network


class Node:
    """`job` gives the job as it is now, since the script may change between attempts."""

    def __init__(
        self, rendezvous: Rendezvous, config: ParallelConfig, job: Callable[[], Job], interrupts: Interrupts
    ) -> None:
        self._rendezvous, self._job, self._interrupts = rendezvous, job, interrupts
        self._loop = interrupts.loop
        self._membership = Membership(
            self._loop, rendezvous, config, job(), self._on_message, self._open_store
        )
        self._orders: deque[Start | Over | Refusal] = deque()
        self._supervisor: Supervisor | None = None
        self._listener: socket.socket | None = None
        self._store = ExitStack()
        self._has_opened_store = False

    def attempts(self, server: ForkServer, console: Console) -> Report | None:
        self._server, self._console = server, console
        self._membership.connect(server)
        try:
            while isinstance(order := self._await_start(), Start):
                over = self._attempt(order)
                if not over.sequel or self._interrupts.first:
                    return over.report
                if over.report:
                    console.notice(over.report.message)
                console.notice(over.sequel)
                self._membership.send(Ready())
            return order.report
        finally:
            self._leave_if_interrupted()
            self._store.close()
            self._membership.disconnect()

    def close(self) -> None:
        self._membership.close()
        if self._listener:
            self._listener.close()

    def _await_start(self) -> Start | Over:
        timeout = self._rendezvous.join_timeout
        if not self._loop.run_until(lambda: self._orders or self._interrupts.first, timeout):
            awaited = self._membership.waiting_for or "the other nodes' ranks to end"
            what = f"waited {timeout:g} s at {self._membership.endpoint} for {awaited}"
            self._membership.leave(f"gave up: it {what}")
            return Over(
                Report("timeout", [], f"timeout: {what}; `--rdzv-conf join_timeout=SECONDS` sets the limit")
            )
        order = Over() if self._interrupts.first else self._orders.popleft()
        if isinstance(order, Refusal):
            raise ConfigError(order.why)
        return order

    def _attempt(self, start: Start) -> Over:
        job, placement, console = self._job(), start.placement, self._console
        job = replace(job, env=self._with_interface(job.env, start.peer))
        console.begin_attempt(placement.first_rank, placement.world_size)
        with Supervisor(
            self._server, self._loop, job, placement, console, self._membership.send
        ) as supervisor:
            self._supervisor = supervisor
            self._loop.run_until(lambda: self._orders or self._interrupts.first)
            self._supervisor = None
            self._leave_if_interrupted()
            order = self._orders.popleft() if self._orders else None
            over = order if isinstance(order, Over) else Over()
            limits = job.limits
            grace = limits.grace_after_signal if over.is_orderly else limits.grace_after_failure
            supervisor.wind_down(self._interrupts, over.report, grace)
        console.end_attempt(supervisor.states, over.report)
        self._store.close()
        return over

    def _leave_if_interrupted(self) -> None:
        if self._interrupts.first:
            self._membership.leave(f"got {signal_name(self._interrupts.first)}", is_orderly=True)

    def _on_message(self, message: ToNode) -> None:
        if isinstance(message, Notice):
            self._console.notice(message.text)
        elif isinstance(message, Look):
            self._answer(message)
        elif isinstance(message, Start | Over | Refusal):
            self._orders.append(message)

    def _answer(self, look: Look) -> None:
        if self._supervisor:
            self._supervisor.answer(look)
        elif self._orders and isinstance(self._orders[-1], Start):
            # The look came hard on the heels of the order to start.
            self._loop.after(0.01, lambda: self._answer(look))

    def _open_store(self) -> tuple[str | None, int]:
        """Called on the coordinator's node, which has rank 0."""
        rendezvous, membership = self._rendezvous, self._membership
        is_static, is_first, self._has_opened_store = (
            rendezvous.node_rank is not None,
            not self._has_opened_store,
            True,
        )
        address = None if is_static else rendezvous.local_addr
        if not (address or membership.is_host):
            address = network.address_towards(rendezvous.host)
        # As under torchrun, MASTER_PORT is the port that was given. A restart needs an empty store.
        wants_same_port = rendezvous.store_port == rendezvous.port or (
            is_static and not rendezvous.store_port
        )
        if is_first and wants_same_port and membership.is_host:
            return address, rendezvous.port
        if self._listener is None:
            port = 0 if wants_same_port else rendezvous.store_port or 0
            self._listener = listen_or_refuse(
                network.every_interface(address or rendezvous.host),
                port,
                "parallel.data.collective_data_service_port",
            )
        self._store.enter_context(serving_store(self._server, self._loop, self._listener))
        return address, self._listener.getsockname()[1]

    def _with_interface(self, env: dict[str, str], peer: str | None) -> dict[str, str]:
        """Gloo would advertise what the host's name resolves to, which is often loopback."""
        for host in filter(None, (self._rendezvous.local_addr, self._rendezvous.host, peer)):
            address = network.address_towards(host)
            if address and not network.is_loopback(address) and (interface := network.interface_of(address)):
                return {"GLOO_SOCKET_IFNAME": interface} | env
        return env if peer else loopback_only(env)
