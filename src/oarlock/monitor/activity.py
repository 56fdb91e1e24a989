"""What this process's transport is waiting for, and how it failed.

The transport writes here and the rank's watcher reads, so neither imports the other. Ranks are global.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Wait:
    """An operation that this rank has begun and cannot finish without others."""

    group: str
    """The group's name, the same on all its members."""
    members: tuple[int, ...]
    call: str
    """Such as "all_reduce(4 x float32, sum)" or "recv(4 x float32, from rank 1)"."""
    missing: tuple[int, ...]
    """The ranks that have to act before it can move."""
    any_of: bool
    """One of `missing` is enough, as for a receive from any source."""
    seconds: float
    """How long it has not moved."""
    thread: int | None
    """The `threading.get_ident()` of a thread blocked on it; None if it is pending in the background."""
    progress: int
    """Changes whenever this rank moves data in this group. Equal in two looks: nothing moved between."""
    exact: bool = True
    """False across hosts, where `missing` only says who may be absent. That proves no deadlock."""
    sequence: int | None = None
    """Which of the group's collectives this is, counted alike by all members; None for send and recv."""


@dataclass(frozen=True)
class Failure:
    """Why a collective raised. PyTorch may wrap the exception, and a script may swallow it."""

    kind: Literal["mismatch", "peer_left", "timeout"]
    group: str
    culprits: tuple[int, ...]
    """The odd ones out, the ranks that left, or the ranks that never came."""
    message: str
    calls: dict[int, str] = field(default_factory=dict)
    """What each rank called: all who took part for a mismatch, else this rank alone."""


THREAD_PREFIX = "oarlock-"
"""Starts the name of every Python thread of ours that only serves calls which other threads made."""

_sources: list[Callable[[], Iterable[Wait]]] = []
_failures: list[Failure] = []


def add_source(source: Callable[[], Iterable[Wait]]) -> None:
    _sources.append(source)


def waits() -> list[Wait]:
    """Every stuck operation of this process. Cheap, and safe to call from any thread."""
    return [wait for source in _sources for wait in source()]


def record(failure: Failure) -> None:
    _failures[:] = [failure]


def last_failure() -> Failure | None:
    return _failures[0] if _failures else None
