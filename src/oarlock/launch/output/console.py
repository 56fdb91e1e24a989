"""The sink of `oarlock run`: labelled lines on its own streams, and log files."""

import os
import socket
import termios
from collections.abc import Callable
from contextlib import suppress
from string import Template

from oarlock.launch.job import Job
from oarlock.launch.loop import Loop
from oarlock.launch.output.lines import Lines
from oarlock.launch.output.logs import LogOptions, Logs
from oarlock.launch.output.screen import Terminal, Writer
from oarlock.launch.output.sink import Sink, Stream
from oarlock.monitor.blame import Blame, Report
from oarlock.monitor.state import States

_FDS: dict[Stream, int] = {"stdout": 1, "stderr": 2}


class Console(Sink):
    def __init__(self, loop: Loop, job: Job, options: LogOptions, on_broken_pipe: Callable[[], None]) -> None:
        self._on_broken_pipe = on_broken_pipe
        self._job, self._options = job, options
        self._logs = Logs(options, job.run_id)
        self._writer = Writer()
        self._terminal = Terminal(loop, self._writer.write)
        self._terminal_fds = {fd for fd in _FDS.values() if os.isatty(fd)}
        self._lines: dict[tuple[int, Stream], Lines] = {}
        self._first_rank, self._world_size = 0, job.nproc
        self._has_log_error = False
        self._is_mid_line = False
        if self._logs.is_kept and not options.folder:
            self.notice(f"logs go to {self._logs.folder}")

    @property
    def is_full(self) -> bool:
        return self._writer.is_full

    def begin_attempt(self, first_rank: int, world_size: int) -> None:
        self._first_rank, self._world_size = first_rank, world_size
        self._logs.begin_attempt(self._job.nproc)

    def end_attempt(self, states: States, report: Report | None) -> None:
        for rank, state in states.items():
            self._log(self._logs.record, rank - self._first_rank, state)
        if aftermath := Blame(states, show_hosts=False).aftermath(report.culprits if report else ()):
            self.notice(aftermath)

    def environment(self, local_rank: int) -> dict[str, str]:
        return {"TORCHELASTIC_ERROR_FILE": str(self._logs.error_file(local_rank))}

    def open(self, local_rank: int, stream: Stream) -> tuple[int, int]:
        options, fd = self._options, _FDS[stream]
        is_teed = options.tee.has(local_rank, stream)
        is_logged = is_teed or options.redirects.has(local_rank, stream)
        prefix = self._prefix(local_rank, stream, is_teed)
        self._logs.open(local_rank, stream, prefix)
        if (is_teed or not is_logged) and (options.shown_ranks is None or local_rank in options.shown_ranks):
            self._lines[local_rank, stream] = Lines(prefix, split_returns=fd not in self._terminal_fds)
            if fd in self._terminal_fds and not is_logged:
                with suppress(OSError, termios.error):
                    return _pseudo_terminal(fd, len(prefix))
        return os.pipe()

    def write(self, local_rank: int, stream: Stream, data: bytes) -> None:
        self._log(self._logs.write, local_rank, stream, data)
        if self._writer.is_broken:
            self._on_broken_pipe()
        lines, fd = self._lines.get((local_rank, stream)), _FDS[stream]
        if lines is None:
            return
        if self._job.nproc == 1 and not lines.prefix:
            # Nothing can mix with it, so even binary output passes unchanged.
            self._writer.write(fd, data)
            if data and (stream == "stderr" or fd in self._terminal_fds):
                self._is_mid_line = not data.endswith(b"\n")
        elif fd in self._terminal_fds:
            self._terminal.feed(fd, lines, data)
        else:
            self._writer.write(fd, lines.feed(data))

    def notice(self, text: str) -> None:
        headline, newline, rest = f"oarlock: {text}".partition("\n")
        if 2 in self._terminal_fds and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            headline = f"\x1b[1m{headline}\x1b[0m"
        start, self._is_mid_line = "\n" if self._is_mid_line else "", False
        data = f"{start}{headline}{newline}{rest}\n".encode(errors="backslashreplace")
        if 2 in self._terminal_fds:
            self._terminal.print(2, data)
        else:
            self._writer.write(2, data)

    def close(self, timeout: float | None) -> None:
        self._logs.close()
        self._writer.finish(timeout)

    def _prefix(self, local_rank: int, stream: Stream, is_teed: bool) -> bytes:
        template = self._job.env.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        if template is None:
            # Rank 0's stdout is the job's result, which other programs may read.
            is_plain = self._world_size == 1 or (stream == "stdout" and self._first_rank + local_rank == 0)
            template = "[${role_name}${local_rank}]:" if is_teed else "" if is_plain else "[rank${rank}] "
        values = {
            "role_name": self._job.role,
            "rank": self._first_rank + local_rank,
            "local_rank": local_rank,
            "hostname": socket.gethostname(),
        }
        return os.fsencode(Template(template).safe_substitute(values))

    def _log(self, action: Callable[..., None], *args: object) -> None:
        try:
            action(*args)
        except OSError as error:
            if not self._has_log_error:
                self._has_log_error = True
                self.notice(f"the logs in {self._logs.folder} are incomplete: {error.strerror}")


def _pseudo_terminal(like: int, margin: int) -> tuple[int, int]:
    """A terminal for a rank to draw on, narrower than the real one by the prefix."""
    rows, columns = termios.tcgetwinsize(like)
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (rows, max(columns - margin, 0)))
    settings = termios.tcgetattr(theirs)
    settings[1] &= ~termios.OPOST
    termios.tcsetattr(theirs, termios.TCSANOW, settings)
    return ours, theirs
