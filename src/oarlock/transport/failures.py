"""Words for the ways in which a collective fails. Ranks are global."""

import traceback
from collections.abc import Iterable, Mapping, Sequence

from oarlock.errors import CollectiveError
from oarlock.monitor import activity
from oarlock.monitor.activity import Failure
from oarlock.monitor.wait_graph import odd_ones_out
from oarlock.monitor.wording import numbered
from oarlock.shm.calls import Call

PostedCall = tuple[Call, Sequence[int], Sequence[int]]
"""A rank's call and, if it is uneven, how many bytes it sends to and expects from each rank."""


def as_error(failure: Failure) -> CollectiveError:
    activity.record(failure)
    return CollectiveError(failure.message)


def disagreement(group: str, calls: Mapping[int, str], culprits: Iterable[int]) -> Failure:
    callers: dict[str, list[int]] = {}
    for rank, call in sorted(calls.items()):
        callers.setdefault(call, []).append(rank)
    lines = [f"  {numbered('rank', ranks)}: {call}" for call, ranks in callers.items()]
    message = "\n".join([f"the ranks of group {group!r} made calls that do not match:", *lines])
    return Failure("mismatch", group, tuple(sorted(culprits)), message, dict(calls))


def mismatch(group: str, members: Sequence[int], posted: Sequence[PostedCall]) -> Failure:
    """Blames the ranks outside the majority; all of them, if there is none."""
    calls = {}
    for rank, (call, sends, expects) in zip(members, posted, strict=True):
        splits = f", sending {list(sends)} and expecting {list(expects)} bytes" if sends else ""
        calls[rank] = call.describe(members) + splits
    made = {rank: call for rank, (call, _, _) in zip(members, posted, strict=True)}
    if len(set(made.values())) > 1:
        return disagreement(group, calls, odd_ones_out(made))
    return disagreement(group, calls, (members[rank] for rank in _ranks_with_wrong_splits(posted)))


def _ranks_with_wrong_splits(posted: Sequence[PostedCall]) -> set[int]:
    """The rank that is in every pair whose splits disagree, or else all that are in one."""
    pairs = [
        {sender, receiver}
        for sender, (_, sends, _) in enumerate(posted)
        for receiver, (_, _, expects) in enumerate(posted)
        if sends[receiver] != expects[sender]
    ]
    return set.intersection(*pairs) or set.union(*pairs)


def timeout(group: str, rank: int, call: str, seconds: float, missing: Sequence[int]) -> Failure:
    message = f"rank {rank} hit its timeout of {seconds:g} s in {call} on group {group!r}"
    if missing:
        message += f", waiting for {numbered('rank', missing)}"
    return Failure("timeout", group, tuple(missing), message, {rank: call})


def is_ours(error: BaseException) -> bool:
    """Whether this package raised it. A signal handler's error may surface at any call, and must pass."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return bool(frame.f_globals.get("__package__") == __package__)
