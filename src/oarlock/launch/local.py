"""One attempt at a job that has one host, from any thread. Both `oarlock run` and `spawn` come here."""

import socket
from contextlib import ExitStack
from dataclasses import dataclass, replace

from oarlock.launch.interrupts import Interrupts
from oarlock.launch.job import Job, Placement
from oarlock.launch.loop import Loop
from oarlock.launch.messages import Look, Notice, Ruling, Verdict
from oarlock.launch.output.sink import Sink
from oarlock.launch.process.client import ForkServer
from oarlock.launch.referee import Referee
from oarlock.launch.store import LOOPBACK, listen, loopback_only, serving_store
from oarlock.launch.supervisor import Supervisor
from oarlock.monitor.blame import Report
from oarlock.monitor.state import States


@dataclass(frozen=True)
class Outcome:
    report: Report | None
    """None if every rank succeeded, or if a signal to the launcher ended the job."""
    states: States


def supervise(
    server: ForkServer,
    job: Job,
    sink: Sink,
    interrupts: Interrupts | None = None,
    store_at: tuple[socket.socket, str] | None = None,
    restarts: int = 0,
) -> Outcome:
    """Returns when every rank is gone. If it raises, as on KeyboardInterrupt, they are gone too."""
    interrupts = interrupts or Interrupts(Loop())
    loop = interrupts.loop
    verdicts: list[Verdict] = []

    def obey(ruling: Ruling) -> None:
        if isinstance(ruling, Look):
            supervisor.answer(ruling)
        elif isinstance(ruling, Notice):
            sink.notice(ruling.text)
        else:
            verdicts.append(ruling)

    with ExitStack() as stack:
        listener, address = store_at or (stack.enter_context(listen(LOOPBACK, 0)), LOOPBACK)
        placement = Placement(job.nproc, address, listener.getsockname()[1], restarts=restarts)
        stack.enter_context(serving_store(server, loop, listener))
        referee = Referee(loop, [(socket.gethostname(), job.nproc)], job.limits, obey)
        stack.callback(referee.retire)
        job = replace(job, env=loopback_only(job.env))
        supervisor = Supervisor(server, loop, job, placement, sink, lambda update: referee.hear(0, update))
        stack.enter_context(supervisor)
        loop.run_until(lambda: verdicts or interrupts.first)
        referee.retire()
        report = verdicts[0].report if verdicts else None
        supervisor.wind_down(interrupts, report, job.limits.grace_after_failure)
    return Outcome(report, supervisor.states)
