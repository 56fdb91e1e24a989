"""Runs this node's ranks for one attempt: starts them, passes on what they do, and ends them."""

import signal
import time
from collections.abc import Callable
from functools import partial

from oarlock.launch.interrupts import Interrupts
from oarlock.launch.job import Job, Placement
from oarlock.launch.loop import Loop
from oarlock.launch.messages import Look, Update
from oarlock.launch.output.sink import Sink
from oarlock.launch.process.client import ForkServer
from oarlock.launch.status import StatusServer
from oarlock.launch.worker import Worker
from oarlock.monitor.blame import Report
from oarlock.monitor.state import States
from oarlock.monitor.wording import numbered

ANSWER_TIME = 0.3
DUMP_TIME = 0.1
# Beside a busy thread, a watcher waits for the GIL after every system call.
SLOW_ANSWER_TIME = 1.0
LEFTOVER_GRACE = 0.5
SLOW_TO_END = 1.0


class Supervisor:
    """A context manager, which leaves no process of the attempt alive. `tell` reaches the referee."""

    def __init__(
        self,
        server: ForkServer,
        loop: Loop,
        job: Job,
        placement: Placement,
        sink: Sink,
        tell: Callable[[Update], object],
    ) -> None:
        self._loop, self._tell, self._sink, self._limits = loop, tell, sink, job.limits
        self._look = 0
        self._lookers: list[Callable[[], object]] = []
        self._is_stopping = self._is_closed = self._wants_stacks = False
        self.workers: list[Worker] = []
        self._status = StatusServer(loop, job, placement, self._look_for_status)
        try:
            for local_rank in range(job.nproc):
                self.workers.append(Worker(server, loop, job, placement, local_rank, sink, self._on_change))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def states(self) -> States:
        return {state.rank: state for state in (worker.state for worker in self.workers)}

    @property
    def has_ended(self) -> bool:
        return not any(worker.process.is_running for worker in self.workers)

    def answer(self, look: Look) -> None:
        """Looks at every rank for the referee."""
        self._look_then(
            lambda: self._is_stopping or self._tell(Update(list(self.states.values()), look.number)),
            wants_stacks=look.is_for_report,
        )

    def wind_down(self, interrupts: Interrupts, report: Report | None, grace: float) -> None:
        """Asks the ranks to end, and gives them their time. A signal to the launcher is passed on instead."""
        self._is_stopping = True
        if not interrupts.first:
            for worker in self.workers:
                worker.interrupt(signal.SIGTERM, spare_if_ending=True)
            reminder = self._loop.after(SLOW_TO_END, lambda: self._tell_of_delay(report, grace))
            self._loop.run_until(lambda: self.has_ended or interrupts.first, grace)
            reminder.cancel()
        if interrupts.first:
            # Python ignores SIGPIPE, which here only means that nobody reads the output any more.
            number = signal.SIGTERM if interrupts.first == signal.SIGPIPE else interrupts.first
            for worker in self.workers:
                worker.interrupt(number, spare_if_ending=False)
            self._loop.run_until(
                lambda: self.has_ended or interrupts.is_urgent, self._limits.grace_after_signal
            )

    def close(self) -> None:
        self._is_stopping = self._is_closed = True
        self._status.close()
        processes = [worker.process for worker in self.workers]
        try:
            for process in processes:
                if process.is_running:
                    process.signal_group(signal.SIGKILL)
            self._loop.run_until(lambda: self.has_ended, 5)
            # What the ranks left behind may have tidying to do, as multiprocessing's resource tracker has.
            deadline = time.monotonic() + LEFTOVER_GRACE
            left = [process for process in processes if process.signal_group(signal.SIGTERM)]
            while left and time.monotonic() < deadline:
                self._loop.run_until(lambda: False, 0.005)
                left = [process for process in left if process.signal_group(0)]
        finally:
            for worker in self.workers:
                worker.close()

    def _tell_of_delay(self, report: Report | None, grace: float) -> None:
        """The report has to come last, but its first line need not wait."""
        if slow := [worker.state.rank for worker in self.workers if worker.process.is_running]:
            headline = report.message.splitlines()[0] + "; " if report else ""
            self._sink.notice(f"{headline}giving {numbered('rank', slow)} up to {grace:g} s to end")

    def _look_for_status(self, reply: Callable[[States], object]) -> None:
        self._look_then(lambda: reply(self.states), wants_stacks=True)

    def _look_then(self, callback: Callable[[], object], *, wants_stacks: bool) -> None:
        """Whoever still waits for an earlier look is served by this one."""
        self._look += 1
        self._lookers.append(callback)
        self._wants_stacks |= wants_stacks
        for worker in self.workers:
            worker.ask(self._look)
        self._loop.after(0, self._finish_look)
        self._loop.after(ANSWER_TIME, partial(self._insist, self._look))

    def _unanswered(self, look: int) -> list[Worker]:
        return [worker for worker in self.workers if worker.answered < look and worker.process.is_running]

    def _insist(self, look: int) -> None:
        if self._lookers and not self._is_closed:
            for worker in self._unanswered(look):
                if self._wants_stacks and not worker.is_looking:
                    worker.ask_without_gil()
            self._loop.after(DUMP_TIME, partial(self._give_up, look, on_slow_ones=False))
            self._loop.after(SLOW_ANSWER_TIME - ANSWER_TIME, partial(self._give_up, look, on_slow_ones=True))

    def _give_up(self, look: int, *, on_slow_ones: bool) -> None:
        if not self._is_closed:
            for worker in self._unanswered(look):
                if on_slow_ones or not worker.is_looking:
                    worker.give_up(look)
            self._finish_look()

    def _finish_look(self) -> None:
        if self._lookers and not self._unanswered(self._look):
            lookers, self._lookers, self._wants_stacks = self._lookers, [], False
            for callback in lookers:
                callback()

    def _on_change(self, worker: Worker) -> None:
        if not self._is_stopping:
            self._tell(Update([worker.state]))
        self._finish_look()
