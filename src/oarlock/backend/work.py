"""The handle of an asynchronous call, and the thread that ends calls which nobody waits for."""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from oarlock._torch_compat.c10d import at_end_of_ddp_backward
from oarlock.backend.tensors import Staging
from oarlock.backend.transport import Transport
from oarlock.diagnosis.activity import THREAD_PREFIX
from oarlock.errors import CollectiveError
from oarlock.shm.calls import ANY_RANK

_settling = threading.RLock()  # reentrant for signal handlers


def seconds_of(timeout: timedelta | None) -> float | None:
    """PyTorch says "no timeout" with zero, or with less."""
    return max(timeout.total_seconds(), 0) or None if timeout else None


class Work(dist.Work):
    """`op` is the transport's handle, or None if the call has already succeeded."""

    _error: CollectiveError | None = None
    _promise: torch.futures.Future[Any] | None = None
    _future: torch.futures.Future[Any] | None = None

    def __init__(
        self,
        completer: "Completer",
        op: Any,
        outputs: Sequence[torch.Tensor],
        staging: Staging | None = None,
        timeout: float | None = None,
        sender: int | None = None,
        on_end: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self._completer, self._op, self._outputs = completer, op, outputs
        self._staging, self._timeout, self._sender, self._on_end = staging, timeout, sender, on_end
        self._settled = op is None and not staging and not on_end
        if op is None and not self._settled:
            self._settle(None)
        elif staging:
            completer.take(self, in_order=sender is None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._settled:
            self.conclude(seconds_of(timeout), eager=True)
        if self._error:
            raise self._error
        return True

    def conclude(self, limit: float | None, eager: bool) -> None:
        """Waits, and keeps the operation's error rather than raise it."""
        transport, op = self._completer.transport, self._op
        try:
            transport.finish(op, self._timeout, limit, eager)
        except CollectiveError as error:
            if not transport.has_failed(op):  # only this wait has run out of time
                raise
            self._settle(error)
        else:
            self._settle(None)

    def _settle(self, error: CollectiveError | None) -> None:
        with _settling:
            if self._settled:
                return
            if self._staging and not error:
                try:
                    self._staging.copy_back()
                except RuntimeError as refusal:
                    error = CollectiveError(f"cannot write a collective's result to its tensor: {refusal}")
            self._error, self._staging, self._settled = error, None, True
            promise = self._promise
        if self._on_end:
            self._on_end()
        if promise is not None:
            self._keep(promise)

    def _keep(self, promise: torch.futures.Future[Any]) -> None:
        if self._error:
            promise.set_exception(self._error)
        else:
            promise.set_result(list(self._outputs))

    def get_future(self) -> torch.futures.Future[Any]:
        with _settling:
            if self._future is not None:
                return self._future
            promise = self._promise = torch.futures.Future[Any]()
            # C++ takes the exception of `set_exception` for a value. One that a callback raises is an error.
            self._future = promise.then(torch.futures.Future.value)
            settled = self._settled
        if settled:
            self._keep(promise)
        # DDP waits for its futures in C++, deaf to signals. Waiting here first also spares two wake-ups.
        elif not at_end_of_ddp_backward(self.wait):
            self._completer.take(self, in_order=self._sender is None)
        return self._future

    def is_completed(self) -> bool:
        if not self._settled:
            try:
                if self._completer.transport.poll(self._op, self._timeout):
                    self.conclude(None, eager=False)
            except CollectiveError as error:
                self._settle(error)
        return self._settled

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> CollectiveError | None:
        self.is_completed()
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return list(self._outputs)

    def source_rank(self) -> int:
        if self._sender is None:
            raise RuntimeError("only a receive has a source rank")
        return self._completer.transport.sender_of(self._op) if self._sender == ANY_RANK else self._sender

    _source_rank = source_rank


class Completer:
    """Ends a transport's works in order, in a thread that starts when it is first needed."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._works: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stopped = False

    def take(self, work: Work, in_order: bool) -> None:
        # A future's callback runs in our thread, and may wait there for a future of its own.
        if self._stopped or threading.current_thread() is self._thread:
            work.conclude(None, eager=False)
        elif not in_order:  # a message ends when it does, and must hold up no other
            name = f"{THREAD_PREFIX}message"
            threading.Thread(target=work.conclude, args=(None, False), name=name, daemon=True).start()
        else:
            self._works.put(work)
            with _settling:
                if self._thread is None:
                    self._thread = threading.Thread(
                        target=self._serve, name=f"{THREAD_PREFIX}futures", daemon=True
                    )
                    self._thread.start()

    def _serve(self) -> None:
        while work := self._works.get():
            work.conclude(None, eager=False)
            del work  # its tensors must not outlive their user's hold on them

    def stop(self, patience: float) -> bool:
        """Returns whether the thread has ended. One that is still in PyTorch at exit aborts the process."""
        self._stopped = True
        self._works.put(None)
        if self._thread is None:
            return True
        with suppress(RuntimeError):  # called from one of its own callbacks
            self._thread.join(patience)
        return not self._thread.is_alive()
