"""Carries an exception out of a rank, with its traceback and its causes."""

import io
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, FunctionType, TracebackType

from oarlock.launch.spawn.pickling import ReplyPickler, ReplyUnpickler
from oarlock.monitor.stacks import is_launcher

_LONGEST_CHAIN = 20


@dataclass
class RemoteException:
    """Plain data, which the caller can always read, even if the exception itself does not unpickle."""

    pickles: list[bytes]
    """Ways to rebuild it, best first."""
    summary: str
    frames: list[tuple[str, str, int, int]]
    """File, function, the function's first line, and the line that was running."""
    cause: "RemoteException | None"
    context: "RemoteException | None"


def capture(error: BaseException, known: Sequence[object], depth: int = 0) -> RemoteException:
    def linked(other: BaseException | None) -> RemoteException | None:
        return capture(other, known, depth + 1) if other is not None and depth < _LONGEST_CHAIN else None

    # An exception whose constructor takes other arguments than it passes on cannot be unpickled as usual.
    kind, sendable = type(error), {k: v for k, v in vars(error).items() if _pickled(v, known)}
    forms = (error, (kind, error.args, sendable), (kind, tuple(map(repr, error.args)), sendable))
    return RemoteException(
        pickles=[data for form in forms if (data := _pickled(form, known))],
        summary=_summary(error),
        frames=[
            (frame.f_code.co_filename, frame.f_code.co_name, frame.f_code.co_firstlineno, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not (is_launcher(frame.f_code.co_filename) or _is_hidden(frame))
        ],
        cause=linked(error.__cause__),
        context=None if error.__suppress_context__ else linked(error.__context__),
    )


def restore(remote: RemoteException, known: Sequence[object]) -> BaseException:
    candidates = list(_rebuilt(remote, known)) or [RuntimeError(remote.summary)]
    error = next((one for one in candidates if _summary(one) == remote.summary), candidates[0])
    if remote.cause:
        error.__cause__ = restore(remote.cause, known)
    if remote.context:
        error.__context__ = restore(remote.context, known)
    return error.with_traceback(_traceback(remote))


def _is_hidden(frame: FrameType) -> bool:
    """pytest's mark for helpers' frames, which it could not see in the rebuilt ones."""
    return frame.f_locals.get("__tracebackhide__") is True


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _pickled(value: object, known: Sequence[object]) -> bytes:
    buffer = io.BytesIO()
    try:
        ReplyPickler(buffer, known).dump(value)
    except Exception:
        return b""
    return buffer.getvalue()


def _rebuilt(remote: RemoteException, known: Sequence[object]) -> Iterator[BaseException]:
    for data in remote.pickles:
        with suppress(Exception):
            error = ReplyUnpickler(io.BytesIO(data), known).load()
            if isinstance(error, tuple):
                kind, arguments, attributes = error
                error = kind.__new__(kind)
                error.args = arguments
                vars(error).update(attributes)
            yield error


def _traceback(remote: RemoteException) -> TracebackType | None:
    """A real traceback, so that Python, pytest and IPython each show it in their own way."""
    inner = None
    for file, function, first_line, line in reversed(remote.frames):
        code = _never_started.__code__.replace(co_filename=file, co_name=function, co_firstlineno=first_line)
        inner = TracebackType(inner, FunctionType(code, {})().gi_frame, -1, line)
    return inner


def _never_started() -> Iterator[None]:
    """A generator has a frame without running."""
    yield
