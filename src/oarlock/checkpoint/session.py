"""What one world's saves and loads share: above all, the save that is being written in the background."""

import atexit
import threading
from collections.abc import Callable
from pathlib import Path

from oarlock.checkpoint.chunks import Snapshot
from oarlock.checkpoint.manifest import Layout
from oarlock.checkpoint.ranks import Channel, DefaultGroup, SideChannel
from oarlock.errors import CheckpointError
from oarlock.world import World, on_close

_GRACE_SECONDS = 30


class Session:
    def __init__(self, world: World) -> None:
        self.world = world
        self.snapshot = Snapshot()
        self.damaged: set[Path] = set()
        """Checkpoints that `load` passed over. They must not push whole ones out."""
        self._channel: Channel | None = None
        self._writer: threading.Thread | None = None
        self._error: Exception | None = None

    def channel(self) -> Channel:
        if self._channel is None:
            world = self.world
            self._channel = SideChannel(world.rank, world.size) if world.size > 1 else DefaultGroup()
        return self._channel

    def start(self, write: Callable[[], None]) -> None:
        def run() -> None:
            try:
                write()
            except Exception as error:
                self._error = error

        # A daemon, so that a frozen peer cannot keep a failed rank from leaving.
        self._writer = threading.Thread(target=run, name="checkpoint writer", daemon=True)
        self._writer.start()

    def join(self, timeout: float | None = None) -> None:
        if self._writer is not None:
            self._writer.join(timeout)

    def wait(self) -> None:
        """Until the save in the background is over. Raises its error."""
        self.join()
        error, self._writer, self._error = self._error, None, None
        if isinstance(error, CheckpointError):
            raise error
        if error is not None:
            raise CheckpointError(f"the save in the background failed: {error}") from error


_sessions: list[Session] = []


def session_of(world: World) -> Session:
    if not _sessions or _sessions[0].world is not world:
        _sessions[:] = [Session(world)]
        on_close(world, _close)
    return _sessions[0]


def _close() -> None:
    _sessions.pop().wait()


@atexit.register
def _give_grace() -> None:
    """A script that fails skips `_close`, but its last checkpoint is the one that it will want."""
    for session in _sessions:
        session.join(_GRACE_SECONDS)


def layout_of(world: World) -> Layout:
    pipeline = world.runtime.pipeline
    stages, virtual = (pipeline.stage_count, pipeline.virtual_stages_per_rank) if pipeline else (1, 1)
    return Layout(world.size, stages, virtual, world.runtime.tensor_parallel_size)
