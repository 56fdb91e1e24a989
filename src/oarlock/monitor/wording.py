"""The phrases that reports are made of."""

import signal
from collections.abc import Iterable, Sequence
from itertools import groupby
from textwrap import indent

from oarlock.monitor.stacks import printable, user_frame
from oarlock.monitor.state import Frame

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


def layout(headline: str, entries: Iterable[str]) -> str:
    return "\n".join([printable(headline), *(indent(printable(entry), "  ") for entry in entries)])
