"""A line now and then about long reading or writing."""

import sys
import time
from collections.abc import Callable

_SECONDS = 5


def progress(action: str, total: int, suffix: str = "") -> Callable[[int], None]:
    """Returns what to call with each count of bytes."""
    done, shown_at = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, shown_at
        done += count
        if (now := time.monotonic()) - shown_at >= _SECONDS:
            shown_at = now
            print(f"oarlock: {action}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB{suffix}", file=sys.stderr)

    return advance
