"""Looks at this process from another thread: what it waits for, and whether it could do anything else."""

import linecache
import sys
import threading
import time
import traceback
from collections.abc import Hashable
from dataclasses import replace
from types import FrameType

from oarlock.monitor import activity
from oarlock.monitor.activity import Wait
from oarlock.monitor.ending import describe_ending
from oarlock.monitor.stacks import live_stack
from oarlock.monitor.state import Ending, Sighting
from oarlock.monitor.waits import GLOO

# Where a thread stands while C++ makes it wait for a collective: DDP's reducer, or a future.
_PARKING = ("/torch/autograd/graph.py", "/torch/futures/__init__.py", "/torch/nn/parallel/distributed.py")

# Threads that run this code never call a collective, and wake no thread that is waiting for one.
_BYSTANDERS = (
    "/multiprocessing/queues.py",
    "/multiprocessing/resource_sharer.py",
    "/rich/live.py",
    "/tensorboard/summary/writer/",
    "/torch/utils/data/_utils/pin_memory.py",
    "/tqdm/_monitor.py",
    "/wandb/sdk/",
)


def identity(wait: Wait) -> Hashable:
    """Equal in two looks only if it is the same wait and it has not moved."""
    return wait.group, wait.call, wait.sequence, wait.progress, wait.thread


class Sight:
    """Remembers enough between looks to tell a waiting thread from a working one."""

    def __init__(self) -> None:
        self._main = threading.get_ident()
        self._cpu_time: float | None = None
        self._held_since: dict[Hashable, float] = {}
        self._last_look = time.monotonic()

    def waits(self, native: list[Wait]) -> list[Wait]:
        """The transport's waits and `native`, each timed from when it began to hold a thread up."""
        waits = activity.with_declared(activity.waits() + native)
        if self._main_is_idle() and waits and all(wait.thread != self._main for wait in waits):
            frame = sys._current_frames().get(self._main)
            if frame and _may_be_waiting(frame):
                waits = [replace(wait, thread=wait.thread or self._main) for wait in waits]
        now = time.monotonic()
        self._held_since = {
            identity(wait): self._held_since.get(identity(wait), max(self._last_look, now - wait.seconds))
            for wait in waits
        }
        self._last_look = now
        return [replace(wait, seconds=now - self._held_since[identity(wait)]) for wait in waits]

    def sighting(self, waits: list[Wait]) -> Sighting:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        named = {wait.thread for wait in activity.waits()}
        held = [wait.thread for wait in waits if wait.thread in frames]
        ours = {
            thread.ident for thread in threading.enumerate() if thread.name.startswith(activity.THREAD_PREFIX)
        }
        blocked = bool(held) and all(
            thread in named
            or thread in ours
            or _is_passive(frame)
            or (thread in held and _is_parked(frame, waits))
            for thread, frame in frames.items()
        )
        shown = next((thread for thread in held if thread not in ours), self._main)
        stack = live_stack(frames.get(self._main if self._main in held else shown))
        return Sighting(stack, waits, blocked, unwinding=self._unwinding())

    def _unwinding(self) -> Ending | None:
        found: object = sys._current_exceptions().get(self._main)
        error = found[1] if isinstance(found, tuple) else found  # A triple before Python 3.12.
        return describe_ending(error) if isinstance(error, Exception) else None

    def _main_is_idle(self) -> bool:
        if not hasattr(time, "pthread_getcpuclockid"):
            return False
        before, self._cpu_time = self._cpu_time, time.clock_gettime(time.pthread_getcpuclockid(self._main))
        return before == self._cpu_time


def _is_parked(frame: FrameType, waits: list[Wait]) -> bool:
    if frame.f_code.co_filename.endswith("/torch/distributed/distributed_c10d.py"):
        return _is_at_wait(frame) and all(wait.group.startswith(GLOO) for wait in waits)
    # With an accelerator, autograd's own threads may be working while this one sleeps.
    cuda = sys.modules.get("torch.cuda")
    return frame.f_code.co_filename.endswith(_PARKING) and not (cuda and cuda.is_initialized())


def _may_be_waiting(frame: FrameType) -> bool:
    """Whether an idle thread at this frame is likely to be waiting for an operation in the background."""
    return "/torch/" in frame.f_code.co_filename or _is_at_wait(frame)


def _is_at_wait(frame: FrameType) -> bool:
    return ".wait()" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


def _is_passive(frame: FrameType) -> bool:
    """Whether the thread does nothing that matters unless another thread makes it."""
    code = frame.f_code
    if code.co_filename == threading.__file__:
        if code.co_name in ("wait", "join", "_wait_for_tstate_lock"):
            return frame.f_locals.get("timeout") in (None, -1) or _is_bystander(frame)
        if code.co_name == "_shutdown":
            return True
    is_idle_in_pool = code.co_filename.endswith("/concurrent/futures/thread.py") and code.co_name == "_worker"
    return is_idle_in_pool or _is_bystander(frame)


def _is_bystander(frame: FrameType) -> bool:
    """Judged by the code that the thread was started on."""
    files = [outer.f_code.co_filename for outer, _ in traceback.walk_stack(frame)]
    first = next((file for file in reversed(files) if file != threading.__file__), "")
    return any(part in first for part in _BYSTANDERS)
