"""Decides for all nodes when an attempt starts and what follows its end. It lives in the launcher of node 0.

Nodes speak only to it, so the traffic is linear in their number, and there is nothing to agree on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from oarlock.config import ParallelConfig
from oarlock.errors import ConfigError
from oarlock.launch import protocol
from oarlock.launch.job import Assignment
from oarlock.launch.loop import Loop
from oarlock.launch.protocol import Command, Join, KeepAlive, Refusal, Rendezvous, Stop
from oarlock.monitor.detector import SETTLE_TIME, FailureDetector, StackRequest, Timeouts
from oarlock.monitor.report import Kind, Report
from oarlock.monitor.wording import listed, numbered
from oarlock.system.network import is_loopback

OpenStore = Callable[[], tuple[str | None, int]]
"""Gives the address and port of an empty store for the ranks. No address means the endpoint's."""

# Nodes that are added together seldom arrive together, and each resizing is a restart.
_GATHER_NEWCOMERS = 2.0


def node_lost(kind: Kind, node_rank: int, host: str, ranks: range, why: str) -> Report:
    whose = f" ({numbered('rank', ranks)})" if ranks else ""
    message = f"the launcher of node {node_rank} on {host}{whose} {why}"
    return Report(kind if ranks else "timeout", list(ranks), message)


def silence(rendezvous: Rendezvous) -> str:
    limit = rendezvous.silence_limit
    return f"has sent no heartbeat for {limit:g} s: the network is cut, or that host is down or frozen"


@dataclass
class _Member:
    name: str
    join: Join
    node_rank: int = 0
    ranks: range = range(0)
    """With `node_rank`, its place in the latest attempt. A spare has no ranks."""
    missed_heartbeats: int = 0
    claimants: list["_Member"] = field(default_factory=list)
    """Nodes that have claimed its node rank since it was last heard. They may be its replacement."""

    def __str__(self) -> str:
        return (
            self.join.host
            if self.join.node_rank is None
            else f"node {self.join.node_rank} on {self.join.host}"
        )

    def lost(self, kind: Kind, why: str) -> Report:
        return node_lost(kind, self.node_rank, self.join.host, self.ranks, why)


class Coordinator:
    def __init__(
        self,
        loop: Loop,
        rendezvous: Rendezvous,
        config: ParallelConfig,
        max_restarts: int,
        send: Callable[[str, Command], object],
        open_store: OpenStore,
    ) -> None:
        self._loop, self._rendezvous, self._config = loop, rendezvous, config
        self._max_restarts, self._send, self._open_store = max_restarts, send, open_store
        self.nodes: dict[str, _Member] = {}
        """In the order of joining, which puts the coordinator's own node first."""
        self._running: dict[str, _Member] = {}
        self._stopping: set[str] = set()
        """The nodes whose ranks of the last attempt may still be alive."""
        self._detector: FailureDetector | None = None
        self._has_started = self._is_shrinking = self._is_poll_due = False
        self._restarts = 0
        self._last_call: float | None = None
        self._skipped, self._resumed_at = loop.clock.skipped, -math.inf
        self._outcome: Stop | Refusal | None = None
        loop.after(rendezvous.keep_alive_interval, self._check_heartbeats)

    def receive(self, sender: str, message: protocol.FromNode) -> None:
        if (node := self.nodes.get(sender)) is None:
            if isinstance(message, Join):
                self._admit(_Member(sender, message))
            return
        node.missed_heartbeats = 0
        while node.claimants and not isinstance(message, protocol.Leave):
            claimant = node.claimants.pop()
            self._send(claimant.name, Refusal(self._objection(claimant)))
        if isinstance(message, protocol.Update) and self._detector and sender in self._running:
            self._detector.record(node.node_rank, message.states, message.answers, self._loop.clock())
            if not self._is_poll_due:
                # A poll reads every rank, so in a large job it waits for the updates that come together.
                self._loop.after(len(self._detector.history.states) * 2e-5, self._poll)
                self._is_poll_due = True
        elif isinstance(message, protocol.Leave):
            self._remove(node, Stop(node.lost("signal", message.why), is_orderly=message.is_orderly))
        elif isinstance(message, protocol.Ready):
            self._stopping.discard(sender)
            self._try_start()

    def waiting_for(self) -> str:
        rendezvous = self._rendezvous
        if self._detector:
            return f"a place in the job, which runs on {len(self._running)} nodes"
        if self._stopping or self._outcome:
            return ""
        if self._last_call and not self._has_started and len(self.nodes) >= rendezvous.min_nodes:
            return f"more nodes, for up to {rendezvous.last_call_timeout:g} s (last_call_timeout)"
        if rendezvous.node_rank is not None:
            taken = {node.join.node_rank for node in self.nodes.values()}
            return f"{numbered('node', set(range(rendezvous.max_nodes)) - taken)} of {rendezvous.max_nodes}"
        count = max(1, rendezvous.min_nodes - len(self.nodes))
        hosts = listed([node.join.host for node in self.nodes.values()], 6)
        return f"{count} more node{'s' * (count > 1)} of {rendezvous.node_range} (so far: {hosts})"

    def _admit(self, node: _Member) -> None:
        if self._outcome:
            # After a job that ran, the newcomer is of the next one, and tries again when this store closes.
            if not self._has_started:
                self._send(node.name, self._outcome)
        elif self._has_started and (holder := self._holder_of_rank(node)):
            holder.claimants.append(node)
        elif objection := self._objection(node):
            if self._has_started:
                self._send(node.name, Refusal(objection))
            else:
                self.nodes[node.name] = node
                self._finish(Refusal(objection))
        else:
            self.nodes[node.name] = node
            if self._detector:
                self._loop.after(
                    min(_GATHER_NEWCOMERS, self._rendezvous.last_call_timeout), self._try_growing
                )
            else:
                self._try_start()

    def _holder_of_rank(self, node: _Member) -> _Member | None:
        holders = (other for other in self.nodes.values() if other.join.node_rank == node.join.node_rank)
        return None if node.join.node_rank is None else next(holders, None)

    def _objection(self, node: _Member) -> str:
        """Why this node cannot be of the same job as those that have joined."""
        first = next(iter(self.nodes.values()), node)
        for key in first.join.agreed | node.join.agreed:
            if first.join.agreed.get(key) != node.join.agreed.get(key):
                values = (f"{one} has {one.join.agreed.get(key, 'the default')}" for one in (first, node))
                return f"the nodes disagree on {key}: {', and '.join(values)}; give them all the same"
        if holder := self._holder_of_rank(node):
            return (
                f"two launchers claim --node-rank {node.join.node_rank}, on {holder.join.host} and "
                f"{node.join.host}; give each its own, from 0 to {self._rendezvous.max_nodes - 1}"
            )
        return ""

    def _participants(self) -> list[_Member]:
        """The most nodes whose ranks fit the config, by node rank. Raises if no further node could help."""
        least, most = self._rendezvous.min_nodes, self._rendezvous.max_nodes
        nodes = sorted(self.nodes.values(), key=lambda node: node.join.node_rank or 0)[:most]
        for count in range(len(nodes), least - 1, -1):
            ranks = sum(node.join.nproc for node in nodes[:count])
            try:
                self._config.resolved(ranks, f"the {ranks} ranks of {count} nodes")
                return nodes[:count]
            except ConfigError:
                if count == least and len(nodes) == most:
                    raise
        return []

    def _try_start(self) -> None:
        if self._detector or self._outcome or self._stopping:
            return
        try:
            nodes = self._participants()
        except ConfigError as error:
            return self._finish(Refusal(str(error)))
        if nodes and not self._has_started and len(self.nodes) < self._rendezvous.max_nodes:
            self._last_call = self._last_call or self._loop.clock() + self._rendezvous.last_call_timeout
            if (left := self._last_call - self._loop.clock()) > 0:
                return self._loop.after(left, self._try_start)
        if nodes:
            self._start(nodes)

    def _start(self, nodes: list[_Member]) -> None:
        joins = [node.join for node in nodes]
        firsts = list(accumulate((join.nproc for join in joins), initial=0))
        address, port = self._open_store()
        peer = next((join.address for join in joins if join.address and not is_loopback(join.address)), None)
        by_field = zip(*(join.timeouts for join in joins), strict=True)
        timeouts = Timeouts(*(min(value or math.inf for value in values) for values in by_field))
        self._has_started, self._is_shrinking, self._is_poll_due = True, False, False
        self._detector = FailureDetector([(j.host, j.nproc) for j in joins], timeouts, self._loop.clock())
        self._loop.after(SETTLE_TIME, self._poll)
        for node in self.nodes.values():
            node.ranks = range(0)
        for index, node in enumerate(nodes):
            node.node_rank, node.ranks = index, range(firsts[index], firsts[index + 1])
            self._running[node.name] = node
            master = address or node.join.endpoint
            assignment = Assignment(
                firsts[-1], master, port, firsts[index], index, len(nodes), self._restarts
            )
            self._send(node.name, protocol.Start(assignment, peer, joins[0].host, joins[0].nproc))

    def _try_growing(self) -> None:
        states = self._detector.history.states.values() if self._detector else ()
        # Ranks that have finished would start over.
        is_under_way = states and not any(state.ending or state.exit_code is not None for state in states)
        if is_under_way and (count := len(self._participants())) > len(self._running):
            self._stop(Stop(restart=f"restart with {count} nodes, as more have joined", is_orderly=True))

    def _poll(self) -> None:
        assert self._detector
        self._is_poll_due = False
        self._loop.after(SETTLE_TIME, self._poll)
        if (result := self._detector.poll(self._loop.clock())) is None:
            return
        if isinstance(result, StackRequest):
            self._broadcast(result)
        elif result.report is None:
            self._finish(Stop())
        elif result.action == "end":
            self._fail(Stop(result.report))
        else:
            self._loop.after(SETTLE_TIME / 10, self._poll)
            if result.action == "notice":
                self._broadcast(protocol.Notice(result.report.message))

    def _fail(self, stop: Stop) -> None:
        if self._restarts == self._max_restarts:
            self._finish(stop)
        else:
            self._restarts += 1
            stop.restart = f"restart {self._restarts} of {self._max_restarts}"
            self._stop(stop)

    def _remove(self, node: _Member, stop: Stop) -> None:
        is_own = node.name == next(iter(self.nodes))
        del self.nodes[node.name]
        self._stopping.discard(node.name)
        if self._outcome:
            return
        was_running = self._running.pop(node.name, None)
        count = min(len(self.nodes), self._rendezvous.max_nodes)
        if is_own:
            self._finish(stop)
        elif count < self._rendezvous.min_nodes and (was_running or self._is_shrinking):
            self._is_shrinking = False
            self._fail(stop)
        elif was_running:
            self._is_shrinking = True
            stop.restart = f"restart with {count} node{'s' * (count > 1)}"
            self._stop(stop)
        for claimant in node.claimants:
            self._admit(claimant)
        self._try_start()

    def _broadcast(self, command: Command) -> None:
        for name in self._running:
            self._send(name, command)

    def _stop(self, command: Stop | Refusal) -> None:
        self._broadcast(command)
        self._stopping |= self._running.keys()
        self._loop.cancel(self._poll)
        self._detector, self._running = None, {}

    def _finish(self, outcome: Stop | Refusal) -> None:
        self._outcome, self._running = outcome, dict(self.nodes)  # The spares have to hear it too.
        self._stop(outcome)

    def _check_heartbeats(self) -> None:
        """Counts intervals rather than seconds, so that a pause of this launcher's own drops no node."""
        clock, limit = self._loop.clock, self._rendezvous.silence_limit
        self._loop.after(self._rendezvous.keep_alive_interval, self._check_heartbeats)
        before, self._skipped = self._skipped, clock.skipped
        if self._skipped > before and self._skipped - before + clock.LONGEST_STEP > limit:
            self._resumed_at = clock()
        waiting = KeepAlive(self.waiting_for())
        for node in list(self.nodes.values()):
            node.missed_heartbeats += 1
            if node.missed_heartbeats <= self._rendezvous.keep_alive_max_attempt:
                self._send(node.name, KeepAlive() if node.name in self._running else waiting)
                continue
            why = silence(self._rendezvous)
            # If it was only frozen, it finds this when it wakes.
            dropped = f"this node, {node.join.host}, was dropped from the job, for it {why}"
            self._send(node.name, Stop(Report("timeout", list(node.ranks), dropped)))
            blamed = node
            if clock() - self._resumed_at < 2 * limit:
                why = f"was frozen for over {limit:g} s, and node {node.node_rank} gave up on it"
                blamed = next(iter(self.nodes.values()))
            self._remove(node, Stop(blamed.lost("timeout", why)))
