"""Where the nodes of a job meet, and what they and their coordinator say. JSON, never pickles."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from msgspec import Struct, structs

from oarlock.launch.job import Assignment
from oarlock.monitor.detector import StackRequest
from oarlock.monitor.report import Report
from oarlock.monitor.state import RankState

LOOPBACK = "127.0.0.1"
COORDINATOR = "coordinator"
"""The name of its mailbox. Every other node's has a random name."""

Ranks = tuple[int, ...]
_EVENLY_SPACED = -1


@dataclass(frozen=True)
class Rendezvous:
    """The default is a cluster of one host."""

    host: str = LOOPBACK
    port: int = 0
    """0 if there is no other node, and so no endpoint."""
    min_nodes: int = 1
    max_nodes: int = 1
    node_rank: int | None = 0
    """Given in a static rendezvous. Otherwise the coordinator numbers the nodes."""
    run_id: str = "none"
    local_addr: str | None = None
    store_port: int | None = None
    """For the ranks' store, if this node gets rank 0."""
    is_host: bool | None = None
    """Whether this node serves the endpoint; None to find out."""
    join_timeout: float = 600.0
    last_call_timeout: float = 30.0
    """How long a job that has its fewest nodes first waits for more."""
    close_timeout: float = 10.0
    """Longer than `silence_limit`, or a node that is paused at the end would not hear of success."""
    keep_alive_interval: float = 1.0
    keep_alive_max_attempt: float = 8

    @property
    def silence_limit(self) -> float:
        return self.keep_alive_interval * self.keep_alive_max_attempt

    @property
    def node_range(self) -> str:
        return str(self.min_nodes) + (f":{self.max_nodes}" if self.max_nodes > self.min_nodes else "")


class Message(Struct, tag=True, omit_defaults=True):
    pass


class Join(Message):
    host: str
    nproc: int
    node_rank: int | None
    endpoint: str
    """The endpoint's host, as this node names it."""
    address: str | None
    """Where this node's packets to the endpoint come from."""
    agreed: dict[str, str]
    """Settings that have to be the same on all nodes, by the name that users know."""
    timeouts: list[float | None]
    """The fields of `Timeouts`. JSON has null for infinity."""


class Update(Message):
    """Ranks whose state has changed; or all of the node's, with the number of the request that it answers."""

    states: list[RankState]
    answers: int = 0


class Ready(Message):
    """The node's ranks of the last attempt are gone."""


class KeepAlive(Message):
    waiting_for: str = ""
    """From the coordinator: what keeps the next attempt from starting."""


class Leave(Message):
    why: str = ""
    """Completes "the launcher of node 1 ...". Empty at the job's end."""
    is_orderly: bool = False


class Start(Message):
    assignment: Assignment
    peer: str | None
    """An address of some node that is not loopback, if any has one."""
    first_host: str
    first_nproc: int
    """Of node 0, to name it if it is lost."""


class Notice(Message):
    text: str


class Stop(Message):
    """The attempt has ended. With `restart`, which says why, another follows."""

    report: Report | None = None
    restart: str = ""
    is_orderly: bool = False
    """Nothing has crashed, so the ranks get as long to end as after a signal."""


class Refusal(Message):
    why: str


FromNode = Join | Update | Ready | KeepAlive | Leave
Command = KeepAlive | Start | StackRequest | Notice | Stop | Refusal


class Envelope(Struct):
    sender: str
    message: FromNode


def convert_ranks(update: Update, convert: Callable[[Ranks], Ranks]) -> Update:
    """With `pack` or `unpack`. Spelled out by every rank, the groups' members make the traffic quadratic."""

    def converted(state: RankState) -> RankState:
        # Where a wait has to guess who is missing from a collective, the wait graph works that out.
        waits = [
            replace(w, members=convert(w.members), missing=w.missing if w.exact or w.sequence is None else ())
            for w in state.waits
        ]
        calls = [structs.replace(call, members=convert(call.members)) for call in state.calls]
        return structs.replace(state, waits=waits, calls=calls)

    return Update(list(map(converted, update.states)), update.answers)


@lru_cache(maxsize=1024)
def pack(ranks: Ranks) -> Ranks:
    if len(ranks) > 4 and ranks[1] > ranks[0]:
        bounds = ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]
        if ranks == tuple(range(*bounds)):
            return _EVENLY_SPACED, *bounds
    return ranks


@lru_cache(maxsize=1024)
def unpack(ranks: Ranks) -> Ranks:
    return tuple(range(*ranks[1:])) if len(ranks) == 4 and ranks[0] == _EVENLY_SPACED else ranks
