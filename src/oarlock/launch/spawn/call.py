"""The caller's side of `oarlock.spawn`."""

import io
import json
import math
import numbers
import os
import resource
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import IO, Any, Literal, TypeVar

from oarlock.config import ConfigSource, load_config
from oarlock.config.sources import FILE_VARIABLE, FLAGS_VARIABLE
from oarlock.errors import ConfigError, JobFailed
from oarlock.launch.job import Job, Limits, with_thread_default
from oarlock.launch.local import supervise
from oarlock.launch.process.client import anonymous_file
from oarlock.launch.spawn import rank
from oarlock.launch.spawn.exceptions import restore
from oarlock.launch.spawn.output import CallerOutput
from oarlock.launch.spawn.pickling import CallPickler, ReplyUnpickler, every_class
from oarlock.launch.spawn.servers import forked_server, warm_server

Result = TypeVar("Result")
StartMethod = Literal["forkserver", "fork", "spawn"]

_FILES_PER_RANK = 7


def spawn(
    fn: Callable[..., Result],
    nproc: int,
    *args: Any,
    config: ConfigSource = None,
    start_method: StartMethod | None = None,
    timeout: float | timedelta | None = None,
) -> list[Result]:
    """Runs `fn(world, *args)` on `nproc` initialised ranks, and returns their results in rank order.

    Args:
        fn: Any function, a lambda, a closure or one from a notebook cell included.
        nproc: How many ranks to start on this host.
        config: As for `init`.
        start_method: "forkserver" (the default) forks ranks from a clean process that is kept between calls,
            "fork" forks them from the caller, and "spawn" starts a new interpreter for each.
        timeout: A limit in seconds for the whole call.

    Raises:
        JobFailed: With the launcher's report. Its `__cause__` is the culprit's exception, if it raised one.
    """
    finished = run_on_ranks(fn, nproc, args, config, start_method, timeout)
    if finished.failure:
        raise finished.failure from next(iter(finished.exceptions.values()), None)
    return finished.results


@dataclass
class Finished:
    results: list[Any]
    failure: JobFailed | None
    exceptions: dict[int, BaseException]
    """Those of the culprits, by rank."""


class UnsendableArgument(ConfigError):
    """`index` counts the function as 0, and its arguments from 1."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index


def run_on_ranks(
    fn: Callable[..., Any],
    nproc: int,
    args: Sequence[Any],
    config: ConfigSource,
    start_method: StartMethod | None,
    timeout: float | timedelta | None,
) -> Finished:
    _check(fn, nproc, start_method)
    nproc = int(nproc)
    limits, env = Limits(total=_seconds(timeout)), _environment(config, nproc)
    path = [folder for folder in sys.path if isinstance(folder, str)]
    with ExitStack() as stack:
        call, *replies = (stack.enter_context(_buffered_file()) for _ in range(nproc + 1))
        target: Callable[..., None]
        if start_method == "fork":
            known: Sequence[object] = every_class()
            target = partial(rank.run_inherited, stack.enter_context(rank.bequeath(fn, args, known)))
            # A thread pool does not survive a fork, so these ranks get none.
            env["OMP_NUM_THREADS"] = "1"
            server = stack.enter_context(forked_server(env))
        else:
            known = _send(call, fn, args)
            target = partial(rank.run_sent, path, list(sys.argv))
            env = with_thread_default(env, nproc=2)  # Also for one rank, so that all sizes share a server.
            server = stack.enter_context(warm_server(env))
        job = Job(
            target=lambda _: target,
            nproc=nproc,
            env=env,
            path_first=path,
            fresh=start_method == "spawn",
            title=["oarlock.spawn", getattr(fn, "__qualname__", type(fn).__name__)],
            limits=limits,
            files=lambda local_rank: [call.fileno(), replies[local_rank].fileno()],
        )
        if report := supervise(server, job, CallerOutput(nproc)).report:
            failure = JobFailed(report.message, report.kind, report.culprits)
            return Finished([], failure, _exceptions(replies, report.culprits, known))
        if silent := [number for number, reply in enumerate(replies) if _kind(reply) != rank.RESULT]:
            message = f"rank {silent[0]} exited with code 0 before the function returned"
            return Finished([], JobFailed(message, "exit", silent), _exceptions(replies, silent, known))
        return Finished([_result(number, reply, known) for number, reply in enumerate(replies)], None, {})


def _check(fn: object, nproc: object, start_method: object) -> None:
    if not callable(fn):
        raise ConfigError(f"fn={fn!r} is not callable; call spawn(fn, nproc, *args)")
    if not isinstance(nproc, numbers.Integral) or isinstance(nproc, bool) or nproc < 1:
        raise ConfigError(f"nproc={nproc!r} is not valid; give a whole number of ranks, 1 or more")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if most_files != resource.RLIM_INFINITY and int(nproc) * _FILES_PER_RANK > most_files:
        raise ConfigError(
            f"nproc={nproc} needs more than the {most_files} files that this process may open; "
            "start fewer ranks, or raise `ulimit -n`"
        )
    if start_method not in (None, "forkserver", "fork", "spawn"):
        raise ConfigError(f'start_method={start_method!r} is not valid; give "forkserver", "fork" or "spawn"')


def _seconds(timeout: float | timedelta | None) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise ConfigError(f"timeout={timeout!r} is not valid; give a positive number of seconds")
    return seconds or math.inf


def _environment(source: ConfigSource, nproc: int) -> dict[str, str]:
    env = dict(os.environ)
    env.pop(FLAGS_VARIABLE, None)  # Those of a job that the caller is itself a rank of.
    config = load_config(source, env)
    config.resolved(nproc, f"nproc={nproc}")
    if config.collective and config.collective.num_nodes > 1:
        raise ConfigError(
            f"spawn has one host, but parallel.data.collective_num_nodes = {config.collective.num_nodes}; "
            "leave the collective keys out, or use `oarlock run`"
        )
    env.pop(FILE_VARIABLE, None)
    return env | {FLAGS_VARIABLE: json.dumps(config.settings())}


def _buffered_file() -> IO[bytes]:
    """Files, unlike pipes, take any size without a reader, and these have no name to leave behind."""
    with anonymous_file() as file:
        return open(os.dup(file.fileno()), "r+b")


def _send(file: IO[bytes], fn: Callable[..., Any], args: Sequence[Any]) -> Sequence[object]:
    """Returns the classes and functions that went with the call."""
    pickler = CallPickler(file)
    try:
        pickler.send((fn, args))
    except Exception as error:
        index = next((index for index, value in enumerate((fn, *args)) if not _can_send(value)), 0)
        what = f"argument {index} ({type(args[index - 1]).__name__})" if index else "fn, or what it uses,"
        raise UnsendableArgument(
            f"{what} cannot be sent to the ranks: {error}. Make that object inside the function", index
        ) from error
    file.flush()
    return pickler.definitions


def _can_send(value: object) -> bool:
    try:
        CallPickler(io.BytesIO()).send(value)
    except Exception:
        return False
    return True


def _kind(reply: IO[bytes]) -> bytes:
    reply.seek(0)
    return reply.read(1)


def _result(number: int, reply: IO[bytes], known: Sequence[object]) -> Any:
    try:
        with reply:  # Closing it frees its memory before the next is read.
            return ReplyUnpickler(reply, known).load()
    except Exception as error:
        raise ConfigError(
            f"the result of rank {number} cannot be read by the caller: {error}. Return plain data or tensors"
        ) from error


def _exceptions(
    replies: list[IO[bytes]], culprits: list[int], known: Sequence[object]
) -> dict[int, BaseException]:
    return {
        number: restore(ReplyUnpickler(replies[number], known).load(), known)
        for number in culprits
        if _kind(replies[number]) == rank.EXCEPTION
    }
