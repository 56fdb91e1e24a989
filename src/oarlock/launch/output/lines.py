"""Cuts a rank's bytes into whole lines, so that those of different ranks never mix."""

import re

MAX_LINE = 1 << 26
_BARE_RETURN = re.compile(rb"(?:^|(?<=\n))\r+(?=[^\r\n])|(\r+)(?=[^\r\n])")


class Lines:
    """With `split_returns`, each redrawing of a progress bar counts as a line, as suits a file or a pipe."""

    def __init__(self, prefix: bytes, *, split_returns: bool) -> None:
        self.prefix = prefix
        self.unfinished = bytearray()
        self._split_returns = split_returns

    def feed(self, data: bytes) -> bytes:
        """The lines that this data completes, each with the prefix. No data means the end."""
        self.unfinished += data
        if self._split_returns and (b"\r" in data or self.unfinished[-len(data) - 1 :].startswith(b"\r")):
            self.unfinished[:] = _BARE_RETURN.sub(lambda match: b"\n" if match[1] else b"", self.unfinished)
        elif data and b"\n" not in data and len(self.unfinished) < MAX_LINE:
            return b""
        if self.unfinished and (not data or len(self.unfinished) >= MAX_LINE):
            self.unfinished += b"\n"
        whole, newline, self.unfinished = self.unfinished.rpartition(b"\n")
        return self.labelled(bytes(whole)) + b"\n" if newline else b""

    def labelled(self, text: bytes) -> bytes:
        """The text with the prefix wherever the cursor comes to the start of a line."""
        if not self.prefix:
            return text
        if b"\r" in text:
            text = re.sub(rb"\r(?=[^\r\n])", lambda _: b"\r" + self.prefix, text)
        return self.prefix + text.replace(b"\n", b"\n" + self.prefix)
