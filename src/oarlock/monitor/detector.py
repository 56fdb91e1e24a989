"""Decides from the ranks' heartbeats when an attempt has failed. It reads no clock and does no I/O.

A job is ended only when it is certain to be lost, or past a limit that the user set. All else is a notice.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from msgspec import Struct, structs

from oarlock.monitor.activity import GLOO, NCCL
from oarlock.monitor.report import Report, Reporter, root_causes
from oarlock.monitor.state import LONG_WAIT, RankState, States, long_waits

SETTLE_TIME = 0.25
"""How long a failure's report waits for other ranks that are about to fail alike."""
CAUSE_TIME = 1.0
"""How long a rank's exit and what it does to the others may be seen apart, in either order."""


@dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    stall_after: float = 60.0
    wait: float = math.inf
    """For one wait of one rank."""
    total: float = math.inf
    """For the whole of an attempt."""


@dataclass
class History:
    """What has been heard of an attempt, and when."""

    states: States
    started_at: float
    heard_at: dict[int, float] = field(default_factory=dict)
    ended_at: dict[int, float] = field(default_factory=dict)
    """When each rank was first known to have failed or exited."""
    noticed: set[Hashable] = field(default_factory=set)
    """The subjects of the notices that have been printed."""
    show_hosts: bool = False


@dataclass(frozen=True)
class Finding:
    action: Literal["end", "notice", "recheck"]
    report: Report | None
    """None if the attempt has succeeded."""
    subjects: frozenset[Hashable] = frozenset()


class StackRequest(Struct, tag=True):
    """Asks every rank for its stack, with a new heartbeat."""

    number: int
    by_signal: bool
    """The stacks matter enough to get them by signal from ranks that do not answer."""


def detect(history: History, timeouts: Timeouts, now: float, requested_at: float | None) -> Finding | None:
    """`requested_at` is given if every rank's state was sampled after that time. Else it only suspects."""
    states = history.states
    if requested_at is None:
        states = {rank: _aged(state, now - history.heard_at.get(rank, now)) for rank, state in states.items()}
    reporter = Reporter(states, history.show_hosts)
    graph = reporter.graph
    if failed_at := [history.ended_at[rank] for rank, state in states.items() if state.failed]:
        is_settled = _is_settled(states, now - min(failed_at))
        return Finding("end" if is_settled else "recheck", reporter.failure())
    if report := reporter.recorded_mismatch(GLOO):
        return Finding("end", report)
    # NCCL's record numbers some healthy calls alike, and shows what was enqueued, not what has run.
    if NCCL not in history.noticed and (report := reporter.recorded_mismatch(NCCL)):
        report.message = f"NCCL's record suggests a {report.message}"
        return Finding("notice", report, frozenset([NCCL]))
    if all(state.exit_code == 0 for state in states.values()):
        return Finding("end", None)
    longest = max((wait.seconds for wait in graph.blocking.values()), default=-1.0)
    exited = graph.exited_ranks()
    if any(exited[rank] or min(longest, now - history.ended_at[rank]) > 2 * CAUSE_TIME for rank in exited):
        return Finding("end", reporter.early_exit(sorted(exited)))
    if deadlocked := graph.deadlocked_ranks():
        # Ranks are sampled at different moments, but waits that began before the request all held at once.
        blocked_for = min(states[rank].blocked_for or 0 for rank in deadlocked)
        is_proven = requested_at is not None and blocked_for > now - requested_at + LONG_WAIT
        return Finding("end" if is_proven else "recheck", reporter.deadlock(deadlocked))
    if now - history.started_at >= timeouts.total:
        return Finding("end", reporter.time_limit(timeouts.total))
    if longest >= timeouts.wait:
        return Finding("end", reporter.stall(timeouts.wait, "timeout"))
    waits = frozenset((rank, wait.identity) for rank, wait in graph.blocking.items())
    if longest >= timeouts.stall_after and not waits & history.noticed:
        return Finding("notice", reporter.stall(timeouts.stall_after, "stall, still waiting"), waits)
    return None


def _aged(state: RankState, age: float) -> RankState:
    """A node tells when a long wait ends, so until then it goes on. The end of a short one is not told."""
    if not state.waits:
        return state
    waits = state.waits if long_waits(state.waits, state.blocked_for) else []
    return structs.replace(state, waits=[replace(wait, seconds=wait.seconds + age) for wait in waits])


def _is_settled(states: States, waited: float) -> bool:
    """Whether waiting longer after a failure is unlikely to change who is blamed."""
    running = [state for state in states.values() if not state.failed and state.exit_code is None]
    if root_causes(states):
        return waited > SETTLE_TIME or all(state.waits for state in running)
    has_timed_out = any(s.ending and s.ending.collective_error == "timeout" for s in states.values())
    return not running or waited > (SETTLE_TIME if has_timed_out else CAUSE_TIME)


class FailureDetector:
    """Keeps an attempt's history, and has each finding confirmed by one request to all nodes.

    `nodes` gives each node's host and number of ranks.
    """

    def __init__(self, nodes: Sequence[tuple[str, int]], timeouts: Timeouts, now: float) -> None:
        hosts = [host for host, nproc in nodes for _ in range(nproc)]
        states = {rank: RankState(rank, host) for rank, host in enumerate(hosts)}
        self.history = History(states, now, show_hosts=len(nodes) > 1)
        self._timeouts, self._node_count = timeouts, len(nodes)
        self._requests = 0
        self._requested_at: float | None = None
        self._unanswered: set[int] = set()

    def record(self, node: int, states: Sequence[RankState], answers: int, now: float) -> None:
        """`answers` is the number of the request that the node answers, or 0."""
        for state in states:
            self.history.states[state.rank], self.history.heard_at[state.rank] = state, now
            if state.failed or state.exit_code is not None:
                self.history.ended_at.setdefault(state.rank, now)
        if answers == self._requests:
            self._unanswered.discard(node)

    def poll(self, now: float) -> StackRequest | Finding | None:
        """A request to send to all nodes, or a confirmed finding."""
        if self._unanswered:
            return None
        requested_at, self._requested_at = self._requested_at, None
        finding = detect(self.history, self._timeouts, now, requested_at)
        if finding and finding.report and requested_at is None:
            self._requests += 1
            self._requested_at, self._unanswered = now, set(range(self._node_count))
            has_failed = any(state.failed for state in self.history.states.values())
            return StackRequest(self._requests, has_failed or finding.report.kind == "timeout")
        if finding:
            self.history.noticed |= finding.subjects
        return finding
