"""A group that spans hosts: queues its collectives for a thread that runs them at two levels."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from oarlock.backend import failures
from oarlock.backend.channel import PATROL_SECONDS
from oarlock.backend.transport import Collective, NotOurs
from oarlock.backend.two_level import TwoLevel
from oarlock.diagnosis import activity
from oarlock.diagnosis.activity import Failure, Wait
from oarlock.errors import CollectiveError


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
        name: str,
        rank: int,
        members: Sequence[int],
        timeout: Callable[[], float],
    ) -> None:
        self.kind = kind
        self._levels, self._name, self._members, self._timeout = levels, name, tuple(members), timeout
        self._me = members[rank]
        self._changed = threading.Condition()
        self._jobs: deque[Job] = deque()
        self._sequence = 0
        self._moved_at = 0.0
        self._blocked: list[int] = []
        self._failure: Failure | str | None = None
        self._thread: threading.Thread | None = None

    def start(self, collective: Collective, block: bool) -> Job:
        with self._changed:
            self._sequence += 1
            job = Job(collective, self._sequence)
            if self._failure:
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
            self._changed.wait_for(lambda: self._jobs or self._failure)
            if self._failure:
                return False
            job = self._jobs[0]
        try:
            if posted := self._levels.compare(job.collective):
                self._stop(failures.mismatch(self._name, self._members, posted))
                return False
            self._moved_at = time.monotonic()
            self._levels.run(job.collective)
        except Exception as error:
            self._stop(self._failure_from(job, error))
            return False
        with self._changed:
            if not self._failure:
                self._moved_at = time.monotonic()
                self._jobs.popleft().succeeded = True
                job.ended.set()
        return True

    def _describe(self, job: Job) -> str:
        return job.collective.call.describe(self._members)

    def _failure_from(self, job: Job, error: Exception) -> Failure:
        call = self._describe(job)
        message = f"rank {self._me} cannot finish {call} on group {self._name!r}"
        if local := self._levels.local.failure:
            return Failure(
                local.kind, self._name, local.culprits, f"{message}: {local.message}", {self._me: call}
            )
        return Failure(
            "peer_left", self._name, (), f"{message}, for the link to another host: {error}", {self._me: call}
        )

    def _stop(self, failure: Failure | str) -> None:
        with self._changed:
            self._failure = self._failure or failure
            self._levels.stopped = True
            while self._jobs:
                self._jobs.popleft().ended.set()
            self._changed.notify()
        self._levels.local.close()  # which tells our neighbours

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
        if isinstance(self._failure, Failure) and not op.succeeded:
            raise failures.as_error(self._failure)
        if not op.succeeded:
            raise CollectiveError(
                f"{self._describe(op)} cannot run on group {self._name!r}: rank {self._me} {self._failure}"
            )

    def poll(self, op: Job, timeout: float | None) -> bool:
        allowed = timeout or self._timeout()
        if not op.ended.is_set() and time.monotonic() - self._moved_at >= allowed:
            self._stop(failures.timeout(self._name, self._me, self._describe(op), allowed, ()))
        return op.ended.is_set()

    def has_failed(self, op: Job) -> bool:
        return op.ended.is_set() and not op.succeeded

    def abandon(self, op: Job) -> None:
        if not op.ended.is_set():
            self._stop("was interrupted in a collective")

    def waits(self) -> Iterator[Wait]:
        with self._changed:
            job = self._jobs[0] if self._jobs else None
        if job is None:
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
