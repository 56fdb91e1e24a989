"""Describes how a script ended, and whether a collective failed under it."""

import re
import time
import traceback

from oarlock.errors import CollectiveError
from oarlock.monitor import activity
from oarlock.monitor.activity import FailureKind
from oarlock.monitor.stacks import is_launcher, printable, printed_stack, raised_stack
from oarlock.monitor.state import Ending

MAX_TEXT = 20_000
_FROM_WORKER = "\nOriginal Traceback (most recent call last):"

# Gloo, NCCL and the store say what went wrong in words only.
_ENGINE = re.compile(r"gloo|nccl|c10d|DistNetworkError|DistStoreError|DistBackendError", re.IGNORECASE)
_SYMPTOMS: dict[FailureKind, re.Pattern[str]] = {
    "mismatch": re.compile(r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives"),
    "timeout": re.compile(
        r"Timed out waiting|collective operation timeout|wait timeout after|failed to pass monitoredBarrier"
    ),
    "peer_left": re.compile(
        r"Connection (closed|reset) by|Connection refused|Broken pipe|Read error|Socket closed"
        r"|Connection was likely closed|remote process exited|ncclRemoteError|pair closure"
    ),
}


def collective_error_in(text: str) -> FailureKind | None:
    """The failure of a collective that a message of PyTorch's describes, if any."""
    if not _ENGINE.search(text):
        return None
    return next((kind for kind, symptom in _SYMPTOMS.items() if symptom.search(text)), None)


def describe_ending(error: BaseException | None) -> Ending:
    """`error` is what ended the script, or None if it ran to its end."""
    ending = Ending(code=0, at=time.time())
    if error is None:
        return ending
    ending.stack = raised_stack(error.__traceback__)
    if not isinstance(error, SystemExit):
        ending.code = 130 if isinstance(error, KeyboardInterrupt) else 1
        ending.summary, ending.traceback = _formatted(error)
        if _FROM_WORKER in (text := _text(error)):
            _follow_into_worker(ending, text)
    elif isinstance(error.code, int):
        ending.code = error.code & 0xFF
    elif error.code is not None:
        ending.code, ending.message = 1, _clipped(_text(error.code))
    if ending.code:
        _find_collective_error(ending, error)
    return ending


def _follow_into_worker(ending: Ending, text: str) -> None:
    """A DataLoader raises its worker's error again, with the first traceback in the message."""
    where, _, original = text.partition(_FROM_WORKER)
    ending.stack += printed_stack(original)
    last_frame_on = original.rpartition('\n  File "')[2].splitlines()[1:]
    if said := next((line for line in last_frame_on if line and not line.startswith(" ")), ""):
        ending.summary = printable(f"{said[:300]} (in {where.partition(' in ')[2].strip().rstrip('.')})")


def _find_collective_error(ending: Ending, error: BaseException) -> None:
    failure = activity.last_failure()
    chain = _chain(error)
    for link in reversed(chain):
        if not isinstance(link, RuntimeError):
            continue
        text = f"{type(link).__name__}: {_text(link)}"
        if failure and (isinstance(link, CollectiveError) or failure.message in text):
            ending.collective_error, ending.failure = failure.kind, failure
        else:
            ending.collective_error = collective_error_in(text)
        if ending.collective_error:
            ending.stack = raised_stack(link.__traceback__) or ending.stack
            first = chain[-1]
            if ending.collective_error == "mismatch" and link is not first and isinstance(first, Exception):
                # A `finally: barrier()` met the others' next collective. The first error is the cause.
                ending.summary, ending.traceback = _formatted(first)
                ending.stack = raised_stack(first.__traceback__)
                ending.collective_error = ending.failure = None
            return


def _chain(error: BaseException) -> list[BaseException]:
    """The error and those that led to it, latest first."""
    chain = [error]
    while (link := chain[-1].__cause__ or chain[-1].__context__) and not any(link is seen for seen in chain):
        chain.append(link)
    return chain


def _formatted(error: BaseException) -> tuple[str, str]:
    described = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in described.stack if not is_launcher(frame.filename)]
    described.stack = traceback.StackSummary.from_list(frames)
    said = _text(error).strip().partition("\n")[0]
    summary = f"{type(error).__name__}: {said[:300]}" if said else type(error).__name__
    return printable(summary), _clipped("".join(described.format()).rstrip())


def _text(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _clipped(text: str) -> str:
    if len(text) > MAX_TEXT:
        text = (
            f"{text[: MAX_TEXT // 2]}\n[{len(text) - MAX_TEXT} characters left out]\n{text[-MAX_TEXT // 2 :]}"
        )
    return printable(text)
