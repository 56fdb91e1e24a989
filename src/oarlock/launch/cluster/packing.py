"""Shortens the lists of ranks in an update. Spelled out by every rank, they make the traffic quadratic."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from msgspec import structs

from oarlock.launch.messages import Update
from oarlock.monitor.state import RankState

Ranks = tuple[int, ...]
_EVENLY_SPACED = -1


def packed(update: Update) -> Update:
    return Update([_converted(state, _pack) for state in update.states], update.answers)


def unpacked(update: Update) -> Update:
    return Update([_converted(state, _unpack) for state in update.states], update.answers)


def _converted(state: RankState, convert: Callable[[Ranks], Ranks]) -> RankState:
    waits = [
        # Where a wait has to guess who is missing from a collective, the referee works that out.
        replace(
            wait,
            members=convert(wait.members),
            missing=wait.missing if wait.exact or wait.sequence is None else (),
        )
        for wait in state.sighting.waits
    ]
    calls = [structs.replace(call, members=convert(call.members)) for call in state.sighting.calls]
    return structs.replace(state, sighting=structs.replace(state.sighting, waits=waits, calls=calls))


@lru_cache(maxsize=1024)
def _pack(ranks: Ranks) -> Ranks:
    if len(ranks) > 4 and ranks[1] > ranks[0]:
        bounds = ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]
        if ranks == tuple(range(*bounds)):
            return _EVENLY_SPACED, *bounds
    return ranks


@lru_cache(maxsize=1024)
def _unpack(ranks: Ranks) -> Ranks:
    return tuple(range(*ranks[1:])) if len(ranks) == 4 and ranks[0] == _EVENLY_SPACED else ranks
