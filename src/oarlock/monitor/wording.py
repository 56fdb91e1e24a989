"""The phrases that reports are made of."""

import signal
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from textwrap import indent

from oarlock.monitor.stacks import user_frame
from oarlock.monitor.state import Frame, RankState, States
from oarlock.monitor.waits import WaitGraph

MAX_ENTRIES = 8
MAX_STACK = 12


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0, 2-7"."""
    ordered = sorted(set(numbers))
    spans: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        spans += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"{noun}{'s' if len(ordered) > 1 else ''} {listed(spans)}"


def listed(items: Sequence[str], limit: int = 12) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def place(stack: Sequence[Frame]) -> str:
    """The user's line, such as "train.py:12 in main: loss.backward()"."""
    frame = user_frame(stack)
    if frame is None:
        return ""
    return f"{frame.file}:{frame.line} in {frame.function}" + (f": {frame.source}" if frame.source else "")


def at(stack: Sequence[Frame]) -> str:
    return f"\n  at {place(stack)}" if stack else ""


def stack_text(stack: Sequence[Frame]) -> str:
    """A stack as in a traceback. Of a long one, the user's frames and the innermost."""
    if len(stack) > MAX_STACK:
        stack = [frame for frame in stack[:-3] if frame.origin == "user"][3 - MAX_STACK :] + list(stack[-3:])
    return "".join(
        f'\n  File "{frame.file}", line {frame.line}, in {frame.function}'
        + (f"\n    {frame.source}" if frame.source else "")
        for frame in stack
    )


class Narrator:
    """Describes ranks, and says once what is true of several."""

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
            wait = self.graph.held[rank]
            missing = self.graph.missing(wait)
            whom = f" for {'any of ' if wait.any_of else ''}{numbered('rank', missing)}" if missing else ""
            since = f" {wait.seconds:.0f} s" if timed else ""
            texts[rank] = f"waiting{since}{whom} in {wait.call}{at(self.states[rank].sighting.stack)}"
        return texts

    def doing(self, ranks: Iterable[int]) -> dict[int, str]:
        """What each of these ranks is doing, with its stack."""
        texts = {}
        for rank in ranks:
            state = self.states[rank]
            texts[rank] = self.waiting([rank])[rank] if rank in self.graph.held else _doing(state)
            if error := state.sighting.unwinding:
                texts[rank] += f"\n  while handling {error.summary}{at(error.stack)}"
        return texts

    def picture(self) -> list[str]:
        """Every rank of a running job."""
        texts = self.doing(sorted(self.states)) | self.waiting(self.graph.held, timed=True)
        return self.entries(texts, limit=len(texts))


def layout(headline: str, entries: Iterable[str]) -> str:
    return "\n".join([headline, *(indent(entry, "  ") for entry in entries)])


def _doing(state: RankState) -> str:
    stack = state.sighting.stack
    if state.exit_code is not None:
        return f"exited with code {state.exit_code}{at(state.ending.stack if state.ending else [])}"
    if state.condition == "stopped":
        return f"stopped by a signal or a debugger (pid {state.pid}; `kill -CONT {state.pid}` resumes it)"
    if not stack:
        return f"running (pid {state.pid}), with no Python stack to show" if state.pid else "starting"
    if state.condition == "silent":
        return f"busy in native code that holds the GIL{stack_text(stack)}"
    return f"{'running exit hooks' if state.ending else 'running'}{stack_text(stack)}"
