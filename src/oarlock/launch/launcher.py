"""The life of `oarlock run`: attempt after attempt, until the job ends, and then the report."""

import json
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from oarlock.config import ParallelConfig
from oarlock.launch.cluster.settings import Rendezvous
from oarlock.launch.fresh import sets_import_time_variables
from oarlock.launch.interrupts import Interrupts
from oarlock.launch.job import Job
from oarlock.launch.local import supervise
from oarlock.launch.loop import Loop
from oarlock.launch.output.console import Console
from oarlock.launch.output.logs import LogOptions, elastic_error
from oarlock.launch.process.client import PRELOAD, ForkServer
from oarlock.launch.rank.script import Script
from oarlock.monitor.blame import Report
from oarlock.monitor.wording import signal_name


class Launcher:
    def __init__(
        self,
        job: Job,
        logs: LogOptions,
        preload: Sequence[str],
        signals: Sequence[int],
        report_file: Path | None,
        notes: Sequence[str],
    ) -> None:
        first = job.target(0)
        self._script = first if isinstance(first, Script) else None
        is_safe_path = bool(job.env.get("PYTHONSAFEPATH"))
        self._job = replace(
            job, path_first=[self._script.folder] if self._script and not is_safe_path else []
        )
        self._logs, self._preload, self._signals = logs, preload, signals
        self._report_file, self._notes = report_file, notes
        self._interrupts = Interrupts(Loop())

    def run_on_one_host(self, listener: socket.socket, address: str) -> int:
        def attempts(server: ForkServer, console: Console) -> Report | None:
            restarts = 0
            while True:
                console.begin_attempt(0, self._job.nproc)
                outcome = supervise(
                    server, self._job_now(), console, self._interrupts, (listener, address), restarts
                )
                console.end_attempt(outcome.states, outcome.report)
                if not outcome.report or self._interrupts.first or restarts == self._job.max_restarts:
                    return outcome.report
                restarts += 1
                console.notice(outcome.report.message)
                console.notice(f"restart {restarts} of {self._job.max_restarts}")

        return self._run(attempts)

    def run_as_node(self, rendezvous: Rendezvous, config: ParallelConfig) -> int:
        from oarlock.launch.cluster.node import Node

        with closing(Node(rendezvous, config, self._job_now, self._interrupts)) as node:
            return self._run(node.attempts)

    def _job_now(self) -> Job:
        """The script may have been edited since the last attempt."""
        is_fresh = self._job.fresh or (self._script is not None and sets_import_time_variables(self._script))
        return replace(self._job, fresh=is_fresh)

    def _run(self, attempts: Callable[[ForkServer, Console], Report | None]) -> int:
        interrupts = self._interrupts
        with ExitStack() as stack:
            console = Console(interrupts.loop, self._job, self._logs, on_broken_pipe=self._on_broken_pipe)
            stack.callback(lambda: console.close(1 if interrupts.first else None))
            stack.enter_context(
                interrupts.handling(self._signals, lambda number: self._on_signal(console, number))
            )
            for note in self._notes:
                console.notice(note)
            self._remove_old_report()
            with closing(self._start_server()) as server:
                _allow_many_files()
                report = attempts(server, console)
            if report:
                self._write_report(report, console)
                console.notice(report.message)
                return report.exit_code
        return 128 + interrupts.first if interrupts.first else 0

    def _start_server(self) -> ForkServer:
        job = self._job_now()
        if self._script is None or job.fresh:
            return ForkServer((), job.env, title=job.title)
        return ForkServer(
            PRELOAD, job.env, user_modules=self._preload, user_path=self._script.folder, title=job.title
        )

    def _on_signal(self, console: Console, number: int) -> None:
        hint = "; Ctrl-C again kills them at once" if number == signal.SIGINT else ""
        grace = self._job.limits.grace_after_signal
        console.notice(f"got {signal_name(number)}; the ranks have {grace:g} s to end{hint}")

    def _on_broken_pipe(self) -> None:
        self._interrupts.first = self._interrupts.first or signal.SIGPIPE

    def _remove_old_report(self) -> None:
        """A report left by an earlier run would pass for this one's."""
        if self._report_file and self._report_file.is_file():
            with suppress(OSError, ValueError, TypeError):
                if set(json.loads(self._report_file.read_bytes())) == {"kind", "culprits", "message"}:
                    self._report_file.unlink()

    def _write_report(self, report: Report, console: Console) -> None:
        fields = {"kind": report.kind, "culprits": report.culprits, "message": report.message}
        files = {self._report_file: json.dumps(fields, indent=2) + "\n"} if self._report_file else {}
        if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            files[Path(error_file)] = elastic_error(
                report.message.partition("\n")[0], report.message, time.time()
            )
        for path, text in files.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
            except OSError as error:
                console.notice(f"cannot write the report to {path}: {error.strerror}")


def _allow_many_files() -> None:
    """A rank takes five descriptors here. The fork server has started, so the ranks keep the user's limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
