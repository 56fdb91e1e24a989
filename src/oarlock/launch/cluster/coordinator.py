"""Decides for all nodes when an attempt starts and what follows its end. It lives in the launcher of node 0.

Nodes speak only to it, so the traffic is linear in their number, and there is nothing to agree on.
"""

import math
import time
from collections.abc import Callable
from itertools import accumulate

from msgspec import structs

from oarlock.config import ParallelConfig
from oarlock.errors import ConfigError
from oarlock.launch.cluster.packing import unpacked
from oarlock.launch.cluster.protocol import Beat, Join, Leave, Letter, Over, Ready, Refusal, Start, ToNode
from oarlock.launch.cluster.roster import Member, Roster
from oarlock.launch.cluster.settings import Rendezvous
from oarlock.launch.job import Limits, Placement
from oarlock.launch.loop import Loop, Timer
from oarlock.launch.messages import Ruling, Update, Verdict
from oarlock.launch.referee import Referee
from oarlock.monitor.blame import Kind, Report
from oarlock.monitor.wording import numbered
from oarlock.system.network import is_loopback

# Nodes that are added together seldom arrive together, and each resizing is a restart.
_GATHER_NEWCOMERS = 2.0


def node_lost(kind: Kind, node_rank: int, host: str, ranks: range, why: str) -> Report:
    whose = f" ({numbered('rank', ranks)})" if ranks else ""
    return Report(kind, list(ranks), f"the launcher of node {node_rank} on {host}{whose} {why}")


def silence(rendezvous: Rendezvous) -> str:
    limit = rendezvous.silence_limit
    return f"has sent no heartbeat for {limit:g} s: the network is cut, or that host is down or frozen"


class Coordinator:
    """`open_store` gives the address and port of an empty store for the ranks. None means the endpoint."""

    def __init__(
        self,
        loop: Loop,
        rendezvous: Rendezvous,
        config: ParallelConfig,
        max_restarts: int,
        send: Callable[[str, ToNode], object],
        open_store: Callable[[], tuple[str | None, int]],
    ) -> None:
        self._loop, self._rendezvous, self._max_restarts = loop, rendezvous, max_restarts
        self._send, self._open_store = send, open_store
        self._roster = Roster(rendezvous, config)
        self._own_name = ""
        self._team: dict[str, Member] = {}
        """The nodes of the attempt under way."""
        self._referee: Referee | None = None
        self._has_started = self._is_shrinking = False
        self._restarts = 0
        self._last_call: float | None = None
        self._unready = 0
        self._timer = Timer()
        self._ticked_at, self._thawed_at = time.monotonic(), -math.inf
        self._last_word: ToNode | None = None
        loop.after(rendezvous.keep_alive_interval, self._tick)

    @property
    def is_deserted(self) -> bool:
        return not self._roster.members

    def hear(self, letter: Letter) -> None:
        message, member = letter.message, self._roster.members.get(letter.sender)
        if member is None:
            if isinstance(message, Join):
                self._admit(Member(letter.sender, message))
            return
        member.missed_beats = 0
        while member.rivals and not isinstance(message, Leave):
            rival = member.rivals.pop()
            self._send(rival.name, Refusal(self._roster.objection(rival.join) or ""))
        if isinstance(message, Update):
            if self._referee and member.name in self._team:
                self._referee.hear(member.node_rank, unpacked(message))
        elif isinstance(message, Leave):
            report = self._report_on(member, "signal", message.why)
            self._lose(member, Over(report, is_orderly=message.is_orderly))
        elif isinstance(message, Ready):
            self._mark_ready(member)
            self._try_start()

    def _admit(self, member: Member) -> None:
        if self._last_word:
            # After a job that ran, the newcomer is of the next one, and dials again when this store closes.
            if not self._has_started:
                self._send(member.name, self._last_word)
        elif self._has_started and (holder := self._roster.holder_of(member.join)):
            holder.rivals.append(member)
        elif objection := self._roster.objection(member.join):
            if self._has_started:
                self._send(member.name, Refusal(objection))
            else:
                self._roster.add(Member(member.name, structs.replace(member.join, node_rank=None)))
                self._finish(Refusal(objection))
        else:
            self._own_name = self._own_name or member.name
            self._roster.add(member)
            if self._referee:
                self._set_timer(min(_GATHER_NEWCOMERS, self._rendezvous.last_call_timeout), self._try_growing)
            else:
                self._try_start()

    def _try_start(self) -> None:
        if self._referee or self._last_word or self._unready:
            return
        try:
            team = self._roster.team()
        except ConfigError as error:
            self._finish(Refusal(str(error)))
            return
        if not team:
            return
        if not self._has_started and len(self._roster.members) < self._rendezvous.max_nodes:
            self._last_call = self._last_call or time.monotonic() + self._rendezvous.last_call_timeout
            if (left := self._last_call - time.monotonic()) > 0:
                self._set_timer(left, self._try_start)
                return
        self._start(team)

    def _start(self, team: list[Member]) -> None:
        joins = [member.join for member in team]
        firsts = list(accumulate((join.nproc for join in joins), initial=0))
        address, port = self._open_store()
        peer = next((join.address for join in joins if join.address and not is_loopback(join.address)), None)
        limits = Limits(
            min(join.stall_after for join in joins), min(join.wait_limit or math.inf for join in joins)
        )
        self._has_started, self._is_shrinking = True, False
        self._referee = Referee(
            self._loop, [(join.host, join.nproc) for join in joins], limits, self._announce
        )
        for member in self._roster.members.values():
            member.ranks = range(0)
        for node_rank, member in enumerate(team):
            member.node_rank, member.ranks = node_rank, range(firsts[node_rank], firsts[node_rank + 1])
            self._team[member.name] = member
            member.is_ready = False
            self._unready += 1
            master = address or member.join.endpoint
            placement = Placement(
                firsts[-1], master, port, firsts[node_rank], node_rank, len(team), self._restarts
            )
            self._send(member.name, Start(placement, peer, joins[0].host, joins[0].nproc))

    def _try_growing(self) -> None:
        # Ranks that have finished would start over.
        if not self._referee or any(
            s.ending or s.exit_code is not None for s in self._referee.states.values()
        ):
            return
        if (count := len(self._roster.team())) > len(self._team):
            self._end_attempt(
                Over(sequel=f"restart with {count} nodes, as more have joined", is_orderly=True)
            )

    def _announce(self, ruling: Ruling) -> None:
        if not isinstance(ruling, Verdict):
            for name in self._team:
                self._send(name, ruling)
        elif ruling.report:
            self._fail(Over(ruling.report))
        else:
            self._finish(Over())

    def _fail(self, over: Over) -> None:
        if self._restarts == self._max_restarts:
            self._finish(over)
        else:
            self._restarts += 1
            over.sequel = f"restart {self._restarts} of {self._max_restarts}"
            self._end_attempt(over)

    def _lose(self, member: Member, over: Over) -> None:
        self._mark_ready(member)
        self._roster.remove(member)
        if self._last_word:
            return
        was_running = self._team.pop(member.name, None)
        count = min(len(self._roster.members), self._rendezvous.max_nodes)
        if member.name == self._own_name:
            self._finish(over)
        elif count < self._rendezvous.min_nodes and (was_running or self._is_shrinking):
            self._is_shrinking = False
            self._fail(over)
        elif was_running:
            self._is_shrinking = True
            over.sequel = f"restart with {count} node{'s' * (count > 1)}"
            self._end_attempt(over)
        for rival in member.rivals:
            self._admit(rival)
        self._try_start()

    def _end_attempt(self, over: Over) -> None:
        for name in self._team:
            self._send(name, over)
        self._disband()

    def _finish(self, last_word: Over | Refusal) -> None:
        self._last_word = last_word
        for name in self._roster.members:
            self._send(name, last_word)
        self._disband()

    def _disband(self) -> None:
        if self._referee:
            self._referee.retire()
        self._referee, self._team = None, {}

    def _mark_ready(self, member: Member) -> None:
        self._unready -= not member.is_ready
        member.is_ready = True

    def _tick(self) -> None:
        """Counts beats rather than seconds, so that a pause of this launcher's own drops no node."""
        self._loop.after(self._rendezvous.keep_alive_interval, self._tick)
        before, self._ticked_at = self._ticked_at, time.monotonic()
        if self._ticked_at - before > self._rendezvous.silence_limit:
            self._thawed_at = self._ticked_at
        waiting = Beat(self.waiting_for())
        for member in list(self._roster.members.values()):
            member.missed_beats += 1
            if member.missed_beats > self._rendezvous.keep_alive_max_attempt:
                self._drop(member)
            else:
                self._send(member.name, Beat() if member.name in self._team else waiting)

    def _drop(self, member: Member) -> None:
        why, limit = silence(self._rendezvous), self._rendezvous.silence_limit
        # If it was only frozen, it finds this when it wakes.
        farewell = f"this node, {member.join.host}, was dropped from the job, for it {why}"
        self._send(member.name, Over(Report("timeout", list(member.ranks), farewell)))
        blamed, own = member, self._roster.members.get(self._own_name)
        if own and self._ticked_at - self._thawed_at < 2 * limit:
            blamed, why = own, f"was frozen for over {limit:g} s, and node {member.node_rank} gave up on it"
        self._lose(member, Over(self._report_on(blamed, "timeout", why)))

    def waiting_for(self) -> str:
        if self._referee:
            return f"a place in the job, which runs on {len(self._team)} nodes"
        if self._unready or self._last_word:
            return ""
        if (
            self._last_call
            and not self._has_started
            and len(self._roster.members) >= self._rendezvous.min_nodes
        ):
            return f"more nodes, for up to {self._rendezvous.last_call_timeout:g} s (last_call_timeout)"
        return self._roster.absent()

    @staticmethod
    def _report_on(member: Member, kind: Kind, why: str) -> Report:
        kind = kind if member.ranks else "timeout"
        return node_lost(kind, member.node_rank, member.join.host, member.ranks, why)

    def _set_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        self._timer.cancel()
        self._timer = self._loop.after(seconds, callback)
