"""What the supervisors of an attempt and its referee say to each other."""

from msgspec import Struct

from oarlock.monitor.blame import Report
from oarlock.monitor.state import RankState


class Message(Struct, tag=True, omit_defaults=True):
    pass


class Update(Message):
    """From a supervisor: ranks whose state has changed, or all of them in answer to a look."""

    states: list[RankState]
    answers: int = 0


class Look(Message):
    """From the referee: look at every rank now."""

    number: int
    is_for_report: bool = False
    """What is seen will probably be shown, so stacks are wanted also from ranks that do not answer."""


class Notice(Message):
    text: str


class Verdict(Message):
    """From the referee: the attempt is over. Without a report, it succeeded."""

    report: Report | None = None


Ruling = Look | Notice | Verdict
