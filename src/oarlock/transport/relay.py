"""A group that spans hosts: queues its collectives for a thread that runs them at two levels."""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from oarlock._torch_compat.c10d import GroupRequest
from oarlock.errors import CollectiveError
from oarlock.monitor import activity
from oarlock.monitor.activity import Failure, Wait
from oarlock.transport import failures
from oarlock.transport.channel import PATROL_SECONDS
from oarlock.transport.transport import Collective, NotOurs
from oarlock.transport.two_level import TwoLevel

NOTICE_SECONDS = 0.4
"""How often a waiting rank asks the store whether another has stopped."""


@dataclass(eq=False)
class Job:
    collective: Collective
    sequence: int
    ended: threading.Event = field(default_factory=threading.Event)
    succeeded: bool = False


class Relay:
    """The `Transport` of ranks on several hosts. Messages are left to Gloo."""

    def __init__(
        self,
        levels: TwoLevel,
        kind: str,
        request: GroupRequest,
        store: dist.Store,
        timeout: Callable[[], float],
    ) -> None:
        self.kind = kind
        self._levels, self._store, self._timeout = levels, store, timeout
        self._name, self._members, self._me = request.name, request.members, request.members[request.rank]
        self._pid = os.getpid()
        self._asked_at = 0.0
        self._changed = threading.Condition()
        self._jobs: deque[Job] = deque()
        self._sequence = 0
        self._moved_at = 0.0
        self._blocked: list[int] = []
        self._why_stopped: Failure | str | None = None
        self._thread: threading.Thread | None = None

    def start(self, collective: Collective, block: bool) -> Job:
        if os.getpid() != self._pid:
            raise RuntimeError("a forked child cannot use its parent's process group")
        with self._changed:
            self._sequence += 1
            job = Job(collective, self._sequence)
            if self._why_stopped:
                job.ended.set()
                return job
            if not self._jobs:
                self._moved_at = time.monotonic()
            self._jobs.append(job)
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name=f"{activity.THREAD_PREFIX}relay", daemon=True
                )
                self._thread.start()
        return job

    def start_message(self, kind: int, tensor: torch.Tensor, peer: int, tag: int) -> None:
        raise NotOurs(announce=False)

    def sender_of(self, op: Job) -> int:
        raise NotOurs(announce=False)

    def _serve(self) -> None:
        with torch.inference_mode():  # which may write every kind of tensor
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._why_stopped)
            if self._why_stopped:
                return False
            job = self._jobs[0]
        try:
            if posted := self._levels.compare(job.collective):
                self._stop(failures.mismatch(self._name, self._members, posted))
                return False
            self._moved_at = time.monotonic()
            self._levels.run(job.collective)
        except Exception as error:
            self._stop(self._explain(job, error))
            return False
        with self._changed:
            if not self._why_stopped:
                self._moved_at = time.monotonic()
                self._jobs.popleft().succeeded = True
                job.ended.set()
        return True

    def _describe(self, job: Job) -> str:
        return job.collective.call.describe(self._members)

    def _failure(self, job: Job, kind: Any, culprits: Sequence[int], cause: str) -> Failure:
        call = self._describe(job)
        message = f"rank {self._me} cannot finish {call} on group {self._name!r}: {cause}"
        return Failure(kind, self._name, tuple(culprits), message, {self._me: call})

    def _explain(self, job: Job, error: Exception) -> Failure:
        if notice := self._read_notice(job):
            return notice
        if local := self._levels.local.failure:
            return self._failure(job, local.kind, local.culprits, local.message)
        return self._failure(job, "peer_left", (), f"between hosts, {error}")

    def _read_notice(self, job: Job) -> Failure | None:
        """Why another rank will not do its part. Gloo tells only of a process that has ended."""
        with suppress(RuntimeError):  # the store may have gone with its rank
            if self._store.check([f"stopped/{job.sequence}"]):
                first = self._store.get(f"stopped/{job.sequence}").partition(b"\n")[0]
                return self._failure(job, *json.loads(first))
        return None

    def _post_notice(self, why: Failure | str) -> None:
        if isinstance(why, str):
            notice = json.dumps(["peer_left", [self._me], f"rank {self._me} {why}"])
        else:
            notice = json.dumps([why.kind, why.culprits, why.message])
        # The others may get through a job that we have begun, and miss us only in the next.
        begun = self._jobs[0].sequence if self._jobs else None
        with suppress(RuntimeError):
            for sequence in (begun, begun + 1) if begun else (self._sequence + 1,):
                self._store.append(f"stopped/{sequence}", notice + "\n")  # type: ignore[attr-defined]

    def _stop(self, why: Failure | str) -> None:
        with self._changed:
            if self._why_stopped:
                return
            if not isinstance(why, Failure) or why.kind != "mismatch":  # every rank sees a mismatch
                self._post_notice(why)
            self._why_stopped = why
            self._levels.stopped = True
            while self._jobs:
                self._jobs.popleft().ended.set()
            self._changed.notify()
        self._levels.local.close()  # which tells our neighbours at once

    def finish(
        self, op: Job, timeout: float | None = None, limit: float | None = None, eager: bool = True
    ) -> None:
        began = time.monotonic()
        if eager:
            self._blocked.append(threading.get_ident())
        try:
            while not op.ended.wait(PATROL_SECONDS) and not self.poll(op, timeout):
                if limit and time.monotonic() - began >= limit:
                    raise failures.as_error(
                        failures.timeout(self._name, self._me, self._describe(op), limit, ())
                    )
        finally:
            if eager:
                self._blocked.remove(threading.get_ident())
        if isinstance(self._why_stopped, Failure) and not op.succeeded:
            raise failures.as_error(self._why_stopped)
        if not op.succeeded:
            why = f"rank {self._me} {self._why_stopped}"
            raise CollectiveError(f"{self._describe(op)} cannot run on group {self._name!r}: {why}")

    def poll(self, op: Job, timeout: float | None) -> bool:
        now, allowed, job = time.monotonic(), timeout or self._timeout(), self._current()
        if job is None or op.ended.is_set():
            return op.ended.is_set()
        if now - self._moved_at >= allowed:
            self._stop(failures.timeout(self._name, self._me, self._describe(job), allowed, ()))
        elif now - max(self._moved_at, self._asked_at) >= NOTICE_SECONDS:
            self._asked_at = now
            if notice := self._read_notice(job):
                self._stop(notice)
        return op.ended.is_set()

    def has_failed(self, op: Job) -> bool:
        return op.ended.is_set() and not op.succeeded

    def abandon(self, op: Job) -> None:
        if not op.ended.is_set():
            self._stop("was interrupted in a collective")

    def _current(self) -> Job | None:
        with self._changed:
            return self._jobs[0] if self._jobs else None

    def waits(self) -> Iterator[Wait]:
        if (job := self._current()) is None:
            return
        threads: list[int | None] = [*self._blocked]
        for thread in threads or [None]:
            yield Wait(
                group=self._name,
                members=self._members,
                call=self._describe(job),
                missing=tuple(rank for rank in self._members if rank != self._me),
                any_of=False,
                seconds=time.monotonic() - self._moved_at,
                thread=thread,
                progress=job.sequence,
                exact=False,
                sequence=job.sequence,
            )

    def drain(self, patience: float) -> None:
        with self._changed:
            jobs = list(self._jobs)
        for job in jobs:
            if not job.ended.wait(patience):
                return

    def prepare_for_exit(self) -> None:
        if self._jobs:
            self.close()

    def close(self) -> None:
        self._stop("closed the group")
        if self._thread:
            self._thread.join(1.0)
