"""What the launchers of a job say to their coordinator, and it to them. JSON, never pickles."""

from msgspec import Struct

from oarlock.launch.job import Placement
from oarlock.launch.messages import Look, Message, Notice, Update
from oarlock.monitor.blame import Report

COORDINATOR = "coordinator"
"""The name of its mailbox. Every other node's has a random name."""


class Join(Message):
    host: str
    nproc: int
    node_rank: int | None
    endpoint: str
    """The host of the meeting place, as this node names it."""
    address: str | None
    """Where this node's packets to the meeting place come from."""
    agreed: dict[str, str]
    """Settings that have to be the same on all nodes, by the name that users know."""
    stall_after: float
    wait_limit: float | None


class Ready(Message):
    """The node's ranks of the last attempt are gone."""


class Beat(Message):
    waiting_for: str = ""
    """From the coordinator: what keeps the next attempt from starting."""


class Leave(Message):
    why: str = ""
    """Completes "the launcher of node 1 ...". Empty at the job's end."""
    is_orderly: bool = False


class Start(Message):
    placement: Placement
    peer: str | None
    """An address of some node that is not loopback, if any has one."""
    first_host: str
    first_nproc: int
    """Of node 0, to name it if it is lost."""


class Over(Message):
    """The attempt has ended. With a `sequel`, which says why, another follows."""

    report: Report | None = None
    sequel: str = ""
    is_orderly: bool = False
    """Nothing has crashed, so the ranks get as long to end as after a signal."""


class Refusal(Message):
    why: str


FromNode = Join | Ready | Beat | Leave | Update
ToNode = Beat | Start | Look | Notice | Over | Refusal


class Letter(Struct):
    sender: str
    message: FromNode
