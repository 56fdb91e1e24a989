"""Keeps Gloo from aborting a process that has done nothing wrong.

A worker thread of Gloo's lets go of a collective's tensors after the caller has moved on, and needs the GIL
for that. If the interpreter is shutting down by then, Python ends the thread in the middle of a destructor:
"terminate called without an active exception".
"""

import time
from contextlib import suppress
from pathlib import Path

_PATIENCE = 2.0


def let_workers_finish() -> None:
    """Waits, without the GIL, until they all sleep. Only Linux shows that."""
    deadline = time.monotonic() + _PATIENCE
    quiet_looks = 0
    while quiet_looks < 2 and time.monotonic() < deadline and (states := _worker_states()):
        quiet_looks = quiet_looks + 1 if states == {"S"} else 0
        time.sleep(0.0005)


def _worker_states() -> set[str]:
    states = set()
    for file in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):
            _, is_worker, fields = file.read_text(errors="replace").partition("(pt_gloo_runloop) ")
            if is_worker:
                states.add(fields[0])
    return states
