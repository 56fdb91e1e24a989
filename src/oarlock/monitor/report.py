"""Finds the ranks that caused a failure, as opposed to its victims, and writes the report."""

import signal
from collections import defaultdict
from collections.abc import Iterable
from textwrap import indent
from typing import Literal

from msgspec import Struct, structs

from oarlock.monitor.activity import Failure, FailureKind
from oarlock.monitor.ending import collective_error_in
from oarlock.monitor.state import Frame, RankState, RecordedCall, States
from oarlock.monitor.wait_graph import WaitGraph, first_mismatch, odd_ones_out
from oarlock.monitor.wording import at, layout, listed, numbered, signal_name, stack_text

Kind = Literal["exception", "signal", "exit", "mismatch", "deadlock", "timeout"]

MAX_ENTRIES = 8
MAX_TRACEBACKS = 3
_MEMORY_HINT = (
    "SIGKILL usually comes from the kernel when memory runs out: see `dmesg`, or the job's memory limit."
)


class Report(Struct):
    kind: Kind
    culprits: list[int]
    message: str
    exit_code: int = 1


def collective_error_of(state: RankState) -> FailureKind | None:
    """How a collective failed under this rank, if that is what ended it."""
    if state.ending and state.ending.code:
        return state.ending.collective_error
    # Gloo and NCCL abort the process from their own threads. Other programs leave only their stderr.
    if state.exit_code == -signal.SIGABRT or (state.exit_code == 1 and not state.ending):
        return collective_error_in(state.stderr_tail)
    return None


def root_causes(states: States) -> list[RankState]:
    """The ranks that failed by themselves, the first of them first."""
    own = [state for state in states.values() if state.failed and not collective_error_of(state)]
    return sorted(own, key=lambda state: (state.ending.at if state.ending else 0, state.rank))


class Reporter:
    """The reports that can be made from the states of all ranks. It says once what is true of several."""

    def __init__(self, states: States, show_hosts: bool) -> None:
        self.states = states
        self.graph = WaitGraph(states)
        self._show_hosts = show_hosts

    def who(self, ranks: Iterable[int]) -> str:
        ranks = sorted(ranks)
        hosts = list(dict.fromkeys(self.states[rank].host for rank in ranks if rank in self.states))
        return numbered("rank", ranks) + (f" on {listed(hosts, 4)}" if self._show_hosts and hosts else "")

    def entries(self, texts: dict[int, str], limit: int = MAX_ENTRIES) -> list[str]:
        """One entry for each distinct text, under the ranks that share it."""
        sharing: dict[str, list[int]] = defaultdict(list)
        for rank, text in texts.items():
            sharing[text].append(rank)
        groups = list(sharing.items())
        entries = [f"{self.who(ranks)}: {text}" for text, ranks in groups[:limit]]
        if others := [rank for _, ranks in groups[limit:] for rank in ranks]:
            entries.append(f"{self.who(others)}: left out, to keep this short")
        return entries

    def waiting(self, ranks: Iterable[int], *, timed: bool = False) -> dict[int, str]:
        texts = {}
        for rank in ranks:
            wait = self.graph.blocking[rank]
            missing = self.graph.missing(wait)
            whom = f" for {'any of ' if wait.any_of else ''}{numbered('rank', missing)}" if missing else ""
            since = f" {wait.seconds:.0f} s" if timed else ""
            texts[rank] = f"waiting{since}{whom} in {wait.call}{at(self.states[rank].stack)}"
        return texts

    def doing(self, ranks: Iterable[int]) -> dict[int, str]:
        """What each of these ranks is doing, with its stack."""
        texts = {}
        for rank in ranks:
            state = self.states[rank]
            texts[rank] = self.waiting([rank])[rank] if rank in self.graph.blocking else _doing(state)
            if state.failed:
                texts[rank] = _gave_up(state)
            elif error := state.unwinding:
                texts[rank] += f"\n  while handling {error.summary}{at(error.stack)}"
        return texts

    def overview(self) -> list[str]:
        """Every rank of a running job."""
        texts = self.doing(sorted(self.states)) | self.waiting(self.graph.blocking, timed=True)
        return self.entries(texts, limit=len(texts))

    def failure(self) -> Report:
        """For a job in which some rank has failed."""
        if own := root_causes(self.states):
            return self._own_failure(own)
        if victims := self._victims("mismatch"):
            return self._refused_mismatch(victims) or self._aborted_mismatch(victims)
        if report := self.recorded_mismatch():
            return report
        if victims := self._victims("timeout"):
            return self._group_timeout(victims)
        victims = self._victims("peer_left")
        healthy = {rank for rank, state in self.states.items() if not state.failed}
        ended = {rank for rank in healthy if self.states[rank].ending or self.states[rank].exit_code == 0}
        left = healthy.intersection(_named_by(victims)) or ended
        # A `finally` block has destroyed the group, and is still tidying up.
        unwinding = [
            structs.replace(self.states[rank], ending=self.states[rank].unwinding) for rank in sorted(left)
        ]
        if raised := [state for state in unwinding if state.ending and not state.ending.collective_error]:
            return self._own_failure(raised)
        return self.early_exit(sorted(left)) if left else self._own_failure(victims)

    def early_exit(self, ranks: list[int]) -> Report:
        gone = all(self.states[rank].ending or self.states[rank].exit_code is not None for rank in ranks)
        texts = self.doing(ranks)
        for rank in ranks:
            if ending := self.states[rank].ending:
                how = "exited with code 0" if ending.stack else "reached the end of its script"
                texts[rank] = how + at(ending.stack)
        did = "exited" if gone else "left the process group"
        headline = f"{self.who(ranks)} {did} while other ranks were waiting for {_them(ranks)}"
        return Report("exit", ranks, layout(headline, self.entries(texts) + self._other_ranks(ranks)))

    def recorded_mismatch(self, backend: str = "") -> Report | None:
        calls = first_mismatch(self.states, backend)
        if not calls:
            return None
        return self._mismatch(odd_ones_out(_signatures(calls)), self._calls_made(calls))

    def deadlock(self, deadlocked: set[int]) -> Report:
        cycle = self.graph.cycle(deadlocked) or sorted(deadlocked)
        # Ranks outside this one cycle that are waited for are as much to blame as those on it.
        culprits = set(deadlocked)
        while idle := culprits - {
            peer for rank in culprits for peer in self.graph.missing(self.graph.blocking[rank])
        }:
            culprits -= idle
        ring = " -> ".join(f"rank {rank}" for rank in [*cycle[:8], cycle[0]])
        headline = f"deadlock: {self.who(culprits or cycle)} wait for each other"
        headline += f" ({ring})" if len(cycle) <= 8 else ""
        entries = self.entries(self.doing([*cycle, *sorted(deadlocked - set(cycle))]))
        return Report("deadlock", sorted(culprits or cycle), layout(headline, entries))

    def stall(self, seconds: float, label: str) -> Report:
        """For the waits that have lasted this long."""
        blocking = {rank: wait for rank, wait in self.graph.blocking.items() if wait.seconds >= seconds}
        awaited = {peer for wait in blocking.values() for peer in self.graph.missing(wait)}
        culprits = self.graph.roots(awaited or blocking) or sorted(blocking)
        longest = max(wait.seconds for wait in blocking.values())
        return self._absence(culprits, f"{longest:.0f} s", label)

    def time_limit(self, seconds: float) -> Report:
        """For a job that has not finished in the time given to the whole of it."""
        running = [rank for rank, state in self.states.items() if state.exit_code is None]
        culprits = self.graph.roots(running)
        headline = f"timeout: {self.who(culprits)} had not finished after {seconds:g} s"
        entries = self.entries(self.doing(culprits)) + self._other_ranks(culprits)
        return Report("timeout", culprits, layout(headline, entries))

    def late_errors(self, reported: Iterable[int]) -> str:
        """What the ranks raised while they were being ended, which no report has shown."""
        texts = {}
        for rank in sorted(self.states.keys() - set(reported)):
            ending = self.states[rank].ending
            if ending and ending.traceback and not ending.collective_error:
                is_ctrl_c = ending.summary == "KeyboardInterrupt"
                texts[rank] = f"interrupted{at(ending.stack)}" if is_ctrl_c else ending.traceback
        return layout("while the ranks were ending:", self.entries(texts, MAX_TRACEBACKS)) if texts else ""

    def _absence(self, culprits: list[int], duration: str, label: str) -> Report:
        if all(rank in self.graph.blocking or self.states[rank].failed for rank in culprits):
            did = f"waited {duration}" + (" for each other" if len(culprits) > 1 else "")
        else:
            did = f"kept other ranks waiting for {duration}"
        entries = self.entries(self.doing(culprits)) + self._other_ranks(culprits)
        return Report("timeout", culprits, layout(f"{label}: {self.who(culprits)} {did}", entries))

    def _own_failure(self, own: list[RankState]) -> Report:
        kind = _kind(own[0])
        alike = [state for state in own if _kind(state) == kind]
        culprits = sorted(state.rank for state in own)
        causes = {state.rank: _cause(state) for state in own}
        first = own[0]
        sharing = [rank for rank, cause in causes.items() if cause == causes[first.rank]]
        cause = _cause(first, plural=len(sharing) > 1)
        headline = f"{self.who(sharing)} {cause}{at(_stack(first))}"
        entries = self.entries(
            {state.rank: _details(state) for state in own if _details(state)}, MAX_TRACEBACKS
        )
        entries += self.entries(
            {s.rank: causes[s.rank] + at(_stack(s)) for s in own if s.rank not in sharing and not _details(s)}
        )
        if any(state.exit_code == -signal.SIGKILL for state in alike):
            entries.append(_MEMORY_HINT)
        code = first.ending.code if first.ending and first.ending.code else first.exit_code or 1
        return Report(kind, culprits, layout(headline, entries), 128 - code if code < 0 else code)

    def _refused_mismatch(self, victims: list[RankState]) -> Report | None:
        """The transport saw every rank's call, and refused them all."""
        failures = _failures(victims)
        if not failures:
            return None
        failure = max(failures, key=lambda failure: len(failure.calls))
        texts = {
            rank: call + at(_stack(self.states[rank]))
            for rank, call in failure.calls.items()
            if rank in self.states
        }
        return self._mismatch(sorted(failure.culprits), texts)

    def _aborted_mismatch(self, victims: list[RankState]) -> Report:
        """Gloo aborted ranks that were sent more than they expected, and their flight recorders with them."""
        aborted = {state.rank for state in victims}
        latest = {rank: s.calls[-1] for rank, s in self.states.items() if s.calls}
        calls = {
            rank: call
            for rank, call in first_mismatch(self.states).items() or latest.items()
            if rank not in aborted
        }
        signatures = _signatures(calls)
        smallest = min(calls.values(), key=lambda call: call.elements, default=None)
        guess = smallest.signature if smallest and len(set(signatures.values())) > 1 else "less"
        texts = {s.rank: f"aborted by Gloo, being sent more than it expected{at(_stack(s))}" for s in victims}
        return self._mismatch(
            odd_ones_out(signatures | dict.fromkeys(aborted, guess)), texts | self._calls_made(calls)
        )

    def _calls_made(self, calls: dict[int, RecordedCall]) -> dict[int, str]:
        texts = {}
        for rank, call in calls.items():
            state = self.states[rank]
            is_latest = call == state.calls[-1] and (state.failed or state.blocking_wait)
            texts[rank] = call.text + (at(_stack(state)) if is_latest else "")
        return texts

    def _mismatch(self, culprits: list[int], texts: dict[int, str]) -> Report:
        did = (
            "made calls that do not match"
            if texts.keys() <= set(culprits)
            else "called a collective differently from the others"
        )
        ordered = dict(sorted(texts.items(), key=lambda item: (item[0] not in culprits, item[0])))
        return Report(
            "mismatch", culprits, layout(f"mismatch: {self.who(culprits)} {did}", self.entries(ordered))
        )

    def _group_timeout(self, victims: list[RankState]) -> Report:
        failed = {rank for rank, state in self.states.items() if state.failed}
        awaited = set(_named_by(victims)) - failed
        if not awaited:
            last_calls = [state.calls[-1] for state in victims if state.calls]
            awaited = {peer for call in last_calls for peer in self.graph.not_reached(call)} - failed
            awaited &= self.states.keys()
        roots = self.graph.roots(awaited or self.states.keys() - failed)
        culprits = sorted(set(roots) - failed or awaited or failed)
        return self._absence(culprits, "the group's whole timeout", "timeout")

    def _other_ranks(self, culprits: Iterable[int]) -> list[str]:
        """The other ranks that wait, or that gave up waiting."""
        texts = self.waiting(sorted(self.graph.blocking))
        for rank, state in self.states.items():
            if state.failed:
                texts[rank] = _gave_up(state)
        return self.entries({rank: texts[rank] for rank in sorted(texts.keys() - set(culprits))})

    def _victims(self, kind: FailureKind) -> list[RankState]:
        return [state for _, state in sorted(self.states.items()) if collective_error_of(state) == kind]


def _failures(victims: list[RankState]) -> list[Failure]:
    return [state.ending.failure for state in victims if state.ending and state.ending.failure]


def _named_by(victims: list[RankState]) -> list[int]:
    return [rank for failure in _failures(victims) for rank in failure.culprits]


def _signatures(calls: dict[int, RecordedCall]) -> dict[int, str]:
    return {rank: call.signature for rank, call in calls.items()}


def _gave_up(state: RankState) -> str:
    failure = state.ending.failure if state.ending else None
    whom = f" for {numbered('rank', failure.culprits)}" if failure and failure.culprits else ""
    call = f" in {failure.calls[state.rank]}" if failure and state.rank in failure.calls else ""
    return f"gave up waiting{whom}{call}{at(_stack(state))}"


def _them(ranks: list[int]) -> str:
    return "it" if len(ranks) == 1 else "them"


def _stack(state: RankState) -> list[Frame]:
    return state.ending.stack if state.ending and state.ending.code else state.stack


def _kind(state: RankState) -> Kind:
    if state.ending and state.ending.code:
        return "exception" if state.ending.traceback else "exit"
    return "signal" if (state.exit_code or 0) < 0 else "exit"


def _cause(state: RankState, *, plural: bool = False) -> str:
    ending, code = state.ending, state.exit_code or 0
    if ending and ending.traceback:
        return f"raised {ending.summary}"
    if ending and ending.code:
        return f"exited with code {ending.code}" + (f": {ending.message}" if ending.message else "")
    be = "were" if plural else "was"
    cause = f"{be} killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
    if state.lost_fork_server:
        return f"{be} killed, because the fork server died"
    return cause + (" after the script had finished" if ending else "")


def _details(state: RankState) -> str:
    if state.ending and state.ending.code:
        return state.ending.traceback
    if state.stack:
        return f"Python stack (most recent call last):{stack_text(state.stack)}"
    if state.stderr_tail and state.exit_code != -signal.SIGKILL:
        return f"its last output on stderr:\n{indent(state.stderr_tail, '  ')}"
    return ""


def _doing(state: RankState) -> str:
    stack = state.stack
    if state.exit_code is not None:
        return f"exited with code {state.exit_code}{at(state.ending.stack if state.ending else [])}"
    if state.condition == "stopped":
        return f"stopped by a signal or a debugger (pid {state.pid}; `kill -CONT {state.pid}` resumes it)"
    if not stack:
        return f"running (pid {state.pid}), with no Python stack to show" if state.pid else "starting"
    if state.condition == "silent":
        return f"busy in native code that holds the GIL{stack_text(stack)}"
    return f"{'running exit hooks' if state.ending else 'running'}{stack_text(stack)}"
