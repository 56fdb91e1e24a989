"""Finds the ranks that caused a failure, as opposed to its victims, and writes the report."""

import signal
from collections.abc import Iterable
from textwrap import indent
from typing import Literal

from msgspec import Struct

from oarlock.diagnosis.ending import fallout_in
from oarlock.diagnosis.state import Fallout, Frame, RankState, States
from oarlock.diagnosis.waits import first_mismatch, odd_ones_out
from oarlock.diagnosis.wording import Narrator, at, layout, numbered, signal_name, stack_text

Kind = Literal["exception", "signal", "exit", "mismatch", "deadlock", "timeout"]

MAX_TRACEBACKS = 3
_MEMORY_HINT = (
    "SIGKILL usually comes from the kernel when memory runs out: see `dmesg`, or the job's memory limit."
)


class Report(Struct):
    kind: Kind
    culprits: list[int]
    message: str
    exit_code: int = 1


def fallout_of(state: RankState) -> Fallout | None:
    """How a collective failed under this rank, if that is what ended it."""
    if state.ending and state.ending.code:
        return state.ending.fallout
    # Gloo and NCCL abort the process from their own threads. A rank without a watcher leaves only its words.
    if state.exit_code == -signal.SIGABRT or (state.exit_code == 1 and not state.ending):
        return fallout_in(state.last_words)
    return None


def originators(states: States) -> list[RankState]:
    """The ranks that failed by themselves, the first of them first."""
    own = [state for state in states.values() if state.failed and not fallout_of(state)]
    return sorted(own, key=lambda state: (state.ending.at if state.ending else 0, state.rank))


class Blame(Narrator):
    """The reports that can be made from one look at all ranks."""

    def failure(self) -> Report:
        """For a job in which some rank has failed."""
        if own := originators(self.states):
            return self._own_failure(own)
        fallen = {kind: self._fallen(kind) for kind in ("mismatch", "timeout", "peer_left")}
        if report := self._refused_mismatch(fallen["mismatch"]) or self.recorded_mismatch():
            return report
        if fallen["mismatch"]:
            return self._aborted_mismatch(fallen["mismatch"])
        if fallen["timeout"]:
            return self._group_timeout(fallen["timeout"])
        victims = fallen["peer_left"]
        left = set(_named_by(victims)) or {
            rank for rank, state in self.states.items() if state.ending or state.exit_code is not None
        }
        left -= {state.rank for state in victims}
        return self.desertion(sorted(left)) if left else self._own_failure(victims)

    def desertion(self, ranks: list[int]) -> Report:
        gone = all(self.states[rank].ending or self.states[rank].exit_code is not None for rank in ranks)
        texts = self.doing(ranks)
        for rank in ranks:
            if ending := self.states[rank].ending:
                how = "exited with code 0" if ending.stack else "reached the end of its script"
                texts[rank] = how + at(ending.stack)
        did = "exited" if gone else "left the process group"
        headline = f"{self.who(ranks)} {did} while other ranks were waiting for {_them(ranks)}"
        return Report("exit", ranks, layout(headline, self.entries(texts) + self._bystanders(ranks)))

    def recorded_mismatch(self) -> Report | None:
        calls = first_mismatch(self.states)
        if not calls:
            return None
        texts = {}
        for rank, call in sorted(calls.items()):
            state = self.states[rank]
            is_latest = call == state.sighting.calls[-1] and (state.failed or state.held_by)
            texts[rank] = call.text + (at(_stack(state)) if is_latest else "")
        return self._mismatch(odd_ones_out(calls), texts)

    def deadlock(self, knot: set[int]) -> Report:
        cycle = self.graph.cycle(knot) or sorted(knot)
        # Ranks outside this one cycle that are waited for are as much to blame as those on it.
        culprits = set(knot)
        while idle := culprits - {peer for rank in culprits for peer in self.graph.held[rank].missing}:
            culprits -= idle
        ring = " -> ".join(f"rank {rank}" for rank in [*cycle[:8], cycle[0]])
        headline = f"deadlock: {self.who(culprits or cycle)} wait for each other"
        headline += f" ({ring})" if len(cycle) <= 8 else ""
        entries = self.entries(self.waiting([*cycle, *sorted(knot - set(cycle))]))
        return Report("deadlock", sorted(culprits or cycle), layout(headline, entries))

    def stall(self, seconds: float) -> Report:
        """For the waits that have lasted this long."""
        held = {rank: wait for rank, wait in self.graph.held.items() if wait.seconds >= seconds}
        awaited = {peer for wait in held.values() for peer in self.graph.missing(wait)}
        culprits = self.graph.roots(awaited or held)
        longest = max(wait.seconds for wait in held.values())
        return self._absence(culprits, f"{longest:.0f} s")

    def overrun(self, seconds: float) -> Report:
        """For a job that has not finished in the time given to the whole of it."""
        running = [rank for rank, state in self.states.items() if state.exit_code is None]
        culprits = self.graph.roots(running)
        headline = f"timeout: {self.who(culprits)} had not finished after {seconds:g} s"
        entries = self.entries(self.doing(culprits)) + self._bystanders(culprits)
        return Report("timeout", culprits, layout(headline, entries))

    def _absence(self, culprits: list[int], duration: str) -> Report:
        if culprits and all(rank in self.graph.held for rank in culprits):
            headline = f"{self.who(culprits)} waited {duration} for each other"
        else:
            headline = f"{self.who(culprits)} kept other ranks waiting for {duration}"
        entries = self.entries(self.doing(culprits)) + self._bystanders(culprits)
        return Report("timeout", culprits, layout(headline, entries))

    def _own_failure(self, own: list[RankState]) -> Report:
        kind = _kind(own[0])
        alike = [state for state in own if _kind(state) == kind]
        culprits = sorted(state.rank for state in own)
        causes = {state.rank: _cause(state) for state in own}
        first = own[0]
        sharing = [rank for rank, cause in causes.items() if cause == causes[first.rank]]
        headline = f"{self.who(sharing)} {causes[first.rank]}{at(_stack(first))}"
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
        failures = [state.ending.failure for state in victims if state.ending and state.ending.failure]
        if not failures:
            return None
        failure = failures[0]
        texts = {
            rank: call + at(_stack(self.states[rank]) if self.states[rank].failed else [])
            for rank, call in sorted(failure.calls.items())
            if rank in self.states
        }
        return self._mismatch(sorted(failure.culprits), texts)

    def _aborted_mismatch(self, victims: list[RankState]) -> Report:
        """Gloo aborted ranks that were sent more than they expected, and their flight recorders with them."""
        texts = {}
        for rank, state in self.states.items():
            if state in victims:
                texts[rank] = "aborted by Gloo, for it was sent more data than it expected" + at(
                    _stack(state)
                )
            elif state.sighting.calls:
                texts[rank] = state.sighting.calls[-1].text + at(_stack(state))
        aborted = {state.rank for state in victims}
        others = sorted(self.states.keys() - aborted)
        return self._mismatch(others if 0 < len(others) <= len(aborted) else sorted(aborted), texts)

    def _mismatch(self, culprits: list[int], texts: dict[int, str]) -> Report:
        headline = f"mismatch: {self.who(culprits)} called a collective differently from the others"
        ordered = dict(sorted(texts.items(), key=lambda item: item[0] not in culprits))
        return Report("mismatch", culprits, layout(headline, self.entries(ordered)))

    def _group_timeout(self, victims: list[RankState]) -> Report:
        fallen = {rank for rank, state in self.states.items() if state.failed}
        awaited = set(_named_by(victims)) - fallen
        if not awaited:
            awaited = {peer for state in victims for peer in self._behind(state)} - fallen
        culprits = self.graph.roots(awaited or self.states.keys() - fallen) or sorted(fallen)
        return self._absence(culprits, "the group's whole timeout")

    def _behind(self, victim: RankState) -> list[int]:
        """The ranks that have not reached the last collective in the victim's flight recorder."""
        if not victim.sighting.calls:
            return []
        last = victim.sighting.calls[-1]
        return [
            rank
            for rank in self.states.keys() & last.members
            if not any(
                call.group == last.group and call.sequence >= last.sequence
                for call in self.states[rank].sighting.calls
            )
        ]

    def _bystanders(self, culprits: Iterable[int]) -> list[str]:
        """The other ranks that wait, or that gave up waiting."""
        texts = self.waiting(sorted(self.graph.held))
        for rank, state in self.states.items():
            if state.failed:
                texts[rank] = _gave_up(state)
        return self.entries({rank: texts[rank] for rank in sorted(texts.keys() - set(culprits))})

    def doing(self, ranks: Iterable[int]) -> dict[int, str]:
        texts = super().doing(ranks)
        return texts | {rank: _gave_up(self.states[rank]) for rank in texts if self.states[rank].failed}

    def _fallen(self, kind: str) -> list[RankState]:
        return [state for _, state in sorted(self.states.items()) if fallout_of(state) == kind]


def _named_by(victims: list[RankState]) -> list[int]:
    failures = [state.ending.failure for state in victims if state.ending and state.ending.failure]
    return [rank for failure in failures for rank in failure.culprits]


def _gave_up(state: RankState) -> str:
    failure = state.ending.failure if state.ending else None
    if failure and state.rank in failure.calls:
        what = f" for {numbered('rank', failure.culprits)} in {failure.calls[state.rank]}"
    else:
        what = ""
    return f"was waiting{what}{at(_stack(state))}"


def _them(ranks: list[int]) -> str:
    return "it" if len(ranks) == 1 else "them"


def _stack(state: RankState) -> list[Frame]:
    return state.ending.stack if state.ending and state.ending.code else state.sighting.stack


def _kind(state: RankState) -> Kind:
    if state.ending and state.ending.code:
        return "exception" if state.ending.traceback else "exit"
    return "signal" if (state.exit_code or 0) < 0 else "exit"


def _cause(state: RankState) -> str:
    ending, code = state.ending, state.exit_code or 0
    if ending and ending.traceback:
        return f"raised {ending.summary}"
    if ending and ending.code:
        return f"exited with code {ending.code}" + (f": {ending.message}" if ending.message else "")
    cause = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
    return cause + (" after its script had finished" if ending else "")


def _details(state: RankState) -> str:
    if state.ending and state.ending.code:
        return state.ending.traceback
    if state.sighting.stack:
        return f"Python stack (most recent call last):{stack_text(state.sighting.stack)}"
    if state.last_words and state.exit_code != -signal.SIGKILL:
        return f"its last output on stderr:\n{indent(state.last_words, '  ')}"
    return ""
