"""What the supervisor hands the ranks' output to."""

import os
from typing import Literal

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")


class Sink:
    """Subclasses define `write` and `notice`. Every method is called from the supervisor's thread."""

    def write(self, local_rank: int, stream: Stream, data: bytes) -> None:
        """Takes bytes as they come, not in lines; and no bytes, once, at the stream's end."""
        raise NotImplementedError

    def notice(self, text: str) -> None:
        """Takes a message of the launcher's own."""
        raise NotImplementedError

    def open(self, local_rank: int, stream: Stream) -> tuple[int, int]:
        """The end to read from, and the end for the rank to write to."""
        return os.pipe()

    def environment(self, local_rank: int) -> dict[str, str]:
        return {}

    @property
    def is_full(self) -> bool:
        """While this is true the ranks' output is not read, so that they wait and the supervisor does not."""
        return False
