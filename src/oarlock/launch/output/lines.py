"""Cuts a rank's bytes into whole lines, so that those of different ranks never mix."""

import re

MAX_LINE = 1 << 26


class Lines:
    """For a file or a pipe, where each redrawing of a progress bar counts as a line."""

    def __init__(self, prefix: bytes) -> None:
        self.prefix = prefix
        self._unfinished = bytearray()
        self._held = b""
        """A carriage return at the end of the data, which a newline may yet follow."""

    def feed(self, data: bytes) -> bytes:
        """The lines that this data completes, each with the prefix. No data means the end."""
        is_end, data = not data, self._held + data
        if b"\r" in data:
            data = re.sub(rb"\r+", b"\r", data)
            # A return at the start of a line draws nothing.
            line_start = rb"(?<=\n)" if self._unfinished else rb"(?:^|(?<=\n))"
            data = re.sub(rb"\r(?=[^\n])", b"\n", re.sub(line_start + rb"\r(?=[^\n])", b"", data))
        self._held = b"\r" if data.endswith(b"\r") and not is_end else b""
        self._unfinished += data.removesuffix(self._held)
        if (is_end and self._unfinished) or len(self._unfinished) >= MAX_LINE:
            self._unfinished += b"\n"
        elif b"\n" not in data:
            return b""
        whole, _, self._unfinished = self._unfinished.rpartition(b"\n")
        return self.prefix + bytes(whole).replace(b"\n", b"\n" + self.prefix) + b"\n"
