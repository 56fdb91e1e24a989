"""The supervisor's view of one rank: its process, its output, and what its watcher says."""

import os
import pickle
import re
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Literal

from msgspec import structs

from oarlock.launch.job import Job, Placement, rank_environment
from oarlock.launch.loop import Channel, Loop
from oarlock.launch.output.sink import STREAMS, Sink, Stream
from oarlock.launch.process.child import Request
from oarlock.launch.process.client import ForkServer, Process, anonymous_file
from oarlock.launch.rank.main import run_rank
from oarlock.launch.rank.watcher import STACK_SIGNAL, News
from oarlock.monitor.stacks import dumped_stack
from oarlock.monitor.state import RankState, Sighting

_TAIL_BYTES = 16_384
_TAIL_LINES = 10
_CRASH = "Fatal Python error"


class Worker:
    def __init__(
        self,
        server: ForkServer,
        loop: Loop,
        job: Job,
        placement: Placement,
        local_rank: int,
        sink: Sink,
        on_change: Callable[["Worker"], None],
    ) -> None:
        self.local_rank = local_rank
        self.answered = 0
        self.is_looking = False
        self._state = RankState(placement.first_rank + local_rank, socket.gethostname())
        self._loop, self._sink, self._on_change = loop, sink, on_change
        self._seen_at = time.monotonic()
        self._is_watched = False
        self._stderr_tail = b""
        self._dump_start: int | None = None
        self._outputs: dict[Stream, int] = {}
        request = self._request(
            job, rank_environment(job, placement, local_rank) | sink.environment(local_rank)
        )
        self._is_program = bool(request.program)
        self._dump = anonymous_file()
        ours, theirs = socket.socketpair()
        self._channel: Channel[News] = Channel(loop, ours, News, self._on_news)
        with theirs, ExitStack() as handed_over:
            fds = [os.dup(0) if job.share_stdin else os.open(os.devnull, os.O_RDONLY)]
            for stream in STREAMS:
                self._outputs[stream], their_end = sink.open(local_rank, stream)
                os.set_blocking(self._outputs[stream], False)
                self._listen(stream)
                fds.append(their_end)
            for fd in fds:
                handed_over.callback(os.close, fd)
            if not self._is_program:
                fds += [theirs.fileno(), self._dump.fileno(), *job.files(local_rank)]
            self.process = Process(server, loop, request, fds, self._on_exit)

    @property
    def state(self) -> RankState:
        """As last heard of, with its waits as old as they are by now."""
        age = time.monotonic() - self._seen_at
        waits = [replace(wait, seconds=wait.seconds + age) for wait in self._state.sighting.waits]
        sighting = structs.replace(self._state.sighting, waits=waits)
        return structs.replace(self._state, pid=self.process.pid or 0, sighting=sighting)

    def ask(self, look: int) -> None:
        """Asks the watcher for a look. Where none can answer, that counts as the answer."""
        if self._is_watched and self.process.is_running:
            # A stopped rank answers when it is continued, and so gives back the waits that we drop now.
            self._channel.send(look)
            if self._condition() != "stopped":
                return
        self.give_up(look)

    def ask_without_gil(self) -> None:
        if self._is_watched and self._channel.is_open:
            self._dump_start = os.fstat(self._dump.fileno()).st_size
            self.process.send_signal(STACK_SIGNAL)

    def give_up(self, look: int) -> None:
        if self.process.is_running:
            if (condition := self._condition()) is None:
                return  # Its exit status is on the way, and may be the cause of the others' failure.
            stack = (
                []
                if self._dump_start is None
                else dumped_stack(self._dumped(self._dump_start), crashed=False)
            )
            self._state.sighting = Sighting(stack, calls=self._state.sighting.calls)
            self._state.condition = condition
        self.answered, self._dump_start = look, None

    def interrupt(self, number: int, *, spare_if_ending: bool) -> None:
        """A script gets to end its own loader workers. A shell, though, would not pass the signal on."""
        self._channel.read()
        if self.process.pid is None:
            self.process.close()
        elif self._is_program or number == signal.SIGINT:
            self.process.signal_group(number)
        elif not (spare_if_ending and (self._state.ending or self._state.sighting.unwinding)):
            self.process.send_signal(number)
        self.process.signal_group(signal.SIGCONT)

    def close(self) -> None:
        self.process.close()
        for stream in list(self._outputs):
            self._drain(stream)
            self._end_output(stream)
        self._channel.close()
        self._dump.close()

    def _request(self, job: Job, env: dict[str, str]) -> Request:
        target = job.target(self.local_rank)
        if isinstance(target, list):
            return Request(env, job.cwd, program=target)
        entry = partial(run_rank, pickle.dumps(target), job.numa_binding)
        return Request(
            env, job.cwd, pickle.dumps(entry), path_first=job.path_first, fresh=job.fresh, title=job.title
        )

    def _on_news(self, news: News) -> None:
        self._is_watched = not news.is_last
        self.answered = max(self.answered, news.answers)
        self.is_looking = news.is_looking or (self.is_looking and not news.sighting)
        if news.ending:
            self._state.ending = news.ending
        if news.sighting:
            self._state.sighting, self._state.condition = news.sighting, "running"
            self._seen_at, self._dump_start = time.monotonic(), None
        if news.ending or news.sighting:
            self._on_change(self)

    def _on_exit(self) -> None:
        self._channel.read()
        for stream in list(self._outputs):
            self._drain(stream)
        state = self._state
        state.exit_code, state.condition = self.process.exit_code, "running"
        state.sighting = Sighting(calls=state.sighting.calls)
        if state.exit_code and not (state.ending and state.ending.code):
            stderr = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self._stderr_tail.decode(errors="replace"))
            # A script that enables `faulthandler` itself sends the stack to stderr.
            _, crashed, dump = (stderr + self._dumped(0)).rpartition(_CRASH)
            if crashed and (state.exit_code or 0) < 0:
                state.sighting.stack = dumped_stack(dump, crashed=True)
            lines = (line.rpartition("\r")[2] for line in stderr.rstrip().replace("\r\n", "\n").split("\n"))
            state.last_words = "\n".join(
                [line[:500] for line in lines if not line.startswith("frame #")][-_TAIL_LINES:]
            )
        self._on_change(self)

    def _condition(self) -> Literal["stopped", "silent"] | None:
        """Of a rank that does not answer; None if it has ended."""
        import psutil

        try:
            process = psutil.Process(self.process.pid)
            status = process.status()
            if status == psutil.STATUS_ZOMBIE and process.num_threads() == 1:
                return None
        except psutil.NoSuchProcess:
            return None
        except psutil.Error:
            return "silent"
        return "stopped" if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) else "silent"

    def _dumped(self, start: int) -> str:
        return os.pread(self._dump.fileno(), 1 << 20, start).decode(errors="replace")

    def _listen(self, stream: Stream) -> None:
        if stream in self._outputs:
            self._loop.watch(self._outputs[stream], partial(self._on_readable, stream))

    def _on_readable(self, stream: Stream) -> None:
        if self._sink.is_full:
            self._loop.forget(self._outputs[stream])
            self._loop.after(0.02, partial(self._listen, stream))
        else:
            self._read(stream)

    def _drain(self, stream: Stream) -> None:
        """Reads what is there now, but not for ever: a child of the rank may still be writing."""
        for _ in range(256):
            if not self._read(stream):
                return

    def _read(self, stream: Stream) -> bool:
        try:
            data = os.read(self._outputs[stream], 1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""  # How a pseudo-terminal ends.
        if not data:
            self._end_output(stream)
            return False
        if stream == "stderr":
            self._stderr_tail = (self._stderr_tail + data)[-_TAIL_BYTES:]
        self._sink.write(self.local_rank, stream, data)
        return True

    def _end_output(self, stream: Stream) -> None:
        if (fd := self._outputs.pop(stream, None)) is not None:
            self._loop.forget(fd)
            os.close(fd)
            self._sink.write(self.local_rank, stream, b"")
