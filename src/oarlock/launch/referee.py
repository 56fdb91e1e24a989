"""Decides from all ranks' states when an attempt is over, and why. One referee serves all nodes."""

import math
import time
from collections.abc import Callable, Hashable, Sequence

from oarlock.launch.job import Limits
from oarlock.launch.loop import Loop, Timer
from oarlock.launch.messages import Look, Notice, Ruling, Update, Verdict
from oarlock.monitor.blame import Blame, Report, originators
from oarlock.monitor.sight import identity
from oarlock.monitor.state import RankState
from oarlock.monitor.waits import WaitGraph, first_mismatch

# How long the first failure waits for others: for ranks about to fail alike, and for the cause of a victim's.
WAIT_FOR_COMPANY = 0.25
WAIT_FOR_CAUSE = 1.0
BETWEEN_LOOKS = 0.25
WAIT_FOR_GROUP = 2.0
"""How long the making of a group may go on after one of its members has exited."""


class Referee:
    """Rules only on a complete look, in which every node has just looked at its ranks.

    What supervisors say unasked only tells it when to look. `nodes` gives each node's host and rank count.
    """

    def __init__(
        self,
        loop: Loop,
        nodes: Sequence[tuple[str, int]],
        limits: Limits,
        announce: Callable[[Ruling], object],
    ) -> None:
        self._loop, self._limits, self._announce = loop, limits, announce
        self._node_count = len(nodes)
        hosts = [host for host, nproc in nodes for _ in range(nproc)]
        self.states = {rank: RankState(rank, host) for rank, host in enumerate(hosts)}
        self._began = time.monotonic()
        self._heard_at: dict[int, float] = {}
        self._look = 0
        self._unanswered: set[int] = set()
        self._next_look = 0.0
        self._timer = Timer()
        self._is_due = False
        self._failed_at: float | None = None
        self._deserted_at = math.inf
        self._knot: Hashable = None
        self._stalls_told: set[Hashable] = set()
        self._is_over = False
        self._plan()

    def hear(self, node: int, update: Update) -> None:
        for state in update.states:
            self.states[state.rank] = state
            self._heard_at[state.rank] = time.monotonic()
        if self._is_over:
            return
        if self._unanswered:
            if update.answers == self._look:
                self._unanswered.discard(node)
                if not self._unanswered:
                    self._rule()
        elif not self._is_due:
            # Planning reads every rank, so in a large job it waits for the updates that come together.
            self._is_due = True
            self._set_timer(len(self.states) * 2e-5, self._plan)

    def retire(self) -> None:
        self._is_over = True
        self._timer.cancel()

    def _plan(self) -> None:
        """Sets the time of the next look."""
        self._is_due = False
        if all(state.exit_code == 0 for state in self.states.values()):
            self._conclude(self._blame().recorded_mismatch())
            return
        now = time.monotonic()
        if self._has_failure():
            due = now
        else:
            graph = WaitGraph(self.states)
            is_suspect = graph.knot() or graph.deserters() or first_mismatch(self.states)
            due = max(self._next_look, now if is_suspect else self._next_limit(graph))
        if due < math.inf:
            self._set_timer(due - now, self._ask)

    def _next_limit(self, graph: WaitGraph) -> float:
        began = min(
            (self._heard_at[rank] - wait.seconds for rank, wait in graph.held.items()), default=math.inf
        )
        stall = math.inf if self._is_told(graph) else self._limits.stall_after
        return min(began + min(stall, self._limits.wait), self._began + self._limits.total)

    def _ask(self) -> None:
        self._look += 1
        self._unanswered = set(range(self._node_count))
        is_overdue = time.monotonic() >= self._next_limit(WaitGraph(self.states))
        self._announce(Look(self._look, self._has_failure() or is_overdue))

    def _rule(self) -> None:
        self._next_look = time.monotonic() + BETWEEN_LOOKS
        blame = self._blame()
        if self._has_failure():
            if self._has_settled():
                self._conclude(blame.failure())
            else:
                self._set_timer(0.02, self._ask)
        elif report := blame.recorded_mismatch() or self._certain_hang(blame) or self._limit_passed(blame):
            self._conclude(report)
        else:
            self._plan()

    def _has_failure(self) -> bool:
        return any(state.failed for state in self.states.values())

    def _has_settled(self) -> bool:
        """Whether waiting longer is unlikely to change who is blamed."""
        self._failed_at = self._failed_at or time.monotonic()
        waited = time.monotonic() - self._failed_at
        states = self.states.values()
        if originators(self.states):
            at_rest = (s.failed or s.exit_code is not None or s.sighting.waits for s in states)
            return waited > WAIT_FOR_COMPANY or all(at_rest)
        has_timed_out = any(state.ending and state.ending.fallout == "timeout" for state in states)
        all_ended = all(state.failed or state.exit_code is not None for state in states)
        return all_ended or waited > (WAIT_FOR_COMPANY if has_timed_out else WAIT_FOR_CAUSE)

    def _certain_hang(self, blame: Blame) -> Report | None:
        deserters, now = blame.graph.deserters(), time.monotonic()
        self._deserted_at = min(self._deserted_at, now) if deserters else math.inf
        if any(deserters.values()) or now - self._deserted_at > WAIT_FOR_GROUP:
            return blame.desertion(sorted(deserters))
        # Ranks are seen at different moments. Two looks in a row that agree show that all waits held at once.
        knot = blame.graph.knot()
        waits = ((rank, wait) for rank in knot for wait in self.states[rank].sighting.waits)
        before, self._knot = (
            self._knot,
            frozenset((rank, identity(wait), wait.missing) for rank, wait in waits),
        )
        return blame.deadlock(knot) if knot and before == self._knot else None

    def _limit_passed(self, blame: Blame) -> Report | None:
        if time.monotonic() >= self._began + self._limits.total:
            return blame.overrun(self._limits.total)
        longest = max((wait.seconds for wait in blame.graph.held.values()), default=-1.0)
        if longest >= self._limits.wait:
            return blame.stall(self._limits.wait, "timeout")
        if longest >= self._limits.stall_after and not self._is_told(blame.graph):
            self._stalls_told = {(rank, identity(wait)) for rank, wait in blame.graph.held.items()}
            self._announce(Notice(blame.stall(self._limits.stall_after, "stall, still waiting").message))
        return None

    def _is_told(self, graph: WaitGraph) -> bool:
        return any((rank, identity(wait)) in self._stalls_told for rank, wait in graph.held.items())

    def _blame(self) -> Blame:
        return Blame(self.states, show_hosts=self._node_count > 1)

    def _conclude(self, report: Report | None) -> None:
        self.retire()
        self._announce(Verdict(report))

    def _set_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        self._timer.cancel()
        self._timer = self._loop.after(seconds, callback)
