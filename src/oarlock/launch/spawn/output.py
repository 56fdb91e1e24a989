"""Hands the ranks' output to whatever the caller's `sys.stdout` is: a terminal, a cell, pytest's capture."""

import codecs
import sys
from contextlib import suppress

from oarlock.launch.output.lines import Lines
from oarlock.launch.output.sink import STREAMS, Sink, Stream


class CallerOutput(Sink):
    def __init__(self, nproc: int) -> None:
        # A lone rank's output can mix with nothing, so it passes as it is, progress bars too.
        self._lines = {
            (rank, stream): Lines(_label(rank, stream), split_returns=True)
            for rank in range(nproc if nproc > 1 else 0)
            for stream in STREAMS
        }
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in STREAMS}

    def write(self, local_rank: int, stream: Stream, data: bytes) -> None:
        if lines := self._lines.get((local_rank, stream)):
            data = lines.feed(data)
        _print(stream, self._decoders[stream].decode(data))

    def notice(self, text: str) -> None:
        _print("stderr", f"oarlock: {text}\n")


def _label(rank: int, stream: Stream) -> bytes:
    return b"" if (rank, stream) == (0, "stdout") else f"[rank{rank}] ".encode()


def _print(stream: Stream, text: str) -> None:
    file = getattr(sys, stream)
    if text and file is not None:
        encoding = getattr(file, "encoding", None) or "utf-8"
        with suppress(BrokenPipeError):
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()
