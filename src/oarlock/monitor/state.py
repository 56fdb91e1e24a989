"""What is known about one rank. Plain data, since it travels between hosts as JSON."""

from typing import Literal

from msgspec import Struct, field

from oarlock.monitor.activity import Failure, Wait

Fallout = Literal["peer_left", "timeout", "mismatch"]
"""How a collective failed under a rank, which need not be that rank's fault."""


class Frame(Struct, frozen=True):
    file: str
    line: int
    function: str
    source: str
    origin: Literal["user", "library", "runtime"]
    """The runtime is Python's standard library, PyTorch and Oarlock."""


class Call(Struct, frozen=True):
    """A collective as PyTorch's flight recorder saw it."""

    group: str
    members: tuple[int, ...]
    sequence: int
    text: str
    signature: str
    """The part of the call on which all members have to agree."""
    elements: int


class Ending(Struct, omit_defaults=True):
    """How a rank's script ended. Its process may still be running exit hooks."""

    code: int
    at: float
    stack: list[Frame] = []
    summary: str = ""
    """The last line of the traceback; empty for a return or `sys.exit`."""
    traceback: str = ""
    message: str = ""
    """The text given to `sys.exit`."""
    fallout: Fallout | None = None
    failure: Failure | None = None
    may_have_joined: bool = True
    """False if the script certainly never called `init_process_group`."""


class Sighting(Struct, omit_defaults=True):
    """One look at a live rank."""

    stack: list[Frame] = []
    waits: list[Wait] = []
    """Those with a `thread` hold the rank up; the others are pending in the background."""
    blocked: bool = False
    """No thread of the rank can do anything until one of `waits` moves."""
    calls: list[Call] = []
    unwinding: Ending | None = None
    """The exception for which the main thread is in an `except` or `finally` block."""


class RankState(Struct, omit_defaults=True):
    rank: int
    host: str
    pid: int = 0
    sighting: Sighting = field(default_factory=Sighting)
    condition: Literal["running", "stopped", "silent"] = "running"
    """A silent rank does not answer: it holds the GIL, or it is not a Python script."""
    ending: Ending | None = None
    exit_code: int | None = None
    """Negative for a signal."""
    last_words: str = ""
    """The end of its stderr, kept if it failed without an exception."""

    @property
    def failed(self) -> bool:
        return bool(self.exit_code or (self.ending and self.ending.code))

    @property
    def held_by(self) -> Wait | None:
        """The wait that has held this rank up for longest."""
        held = (wait for wait in self.sighting.waits if wait.thread is not None)
        return max(held, key=lambda wait: wait.seconds, default=None)


States = dict[int, RankState]
