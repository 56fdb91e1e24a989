"""A rank's life: set up the watcher and the transport, run the target, and tell how it ended."""

import atexit
import faulthandler
import os
import pickle
import signal
import sys
from types import TracebackType

from oarlock.launch.rank.imports import after_torch_import
from oarlock.launch.rank.watcher import STACK_SIGNAL, Watcher
from oarlock.monitor.ending import describe_ending
from oarlock.system.dns import without_dns


def run_rank(target: bytes, numa_binding: str | None, channel: int, dump_file: int, *files: int) -> None:
    """`target` is a pickled callable. Loading it may import the user's modules, so that comes last."""
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpu = int(os.environ["LOCAL_RANK"])
    faulthandler.enable(dump_file)
    # Where the handler is gone, as at exit, a late request for the stacks must not kill the rank.
    signal.signal(STACK_SIGNAL, signal.SIG_IGN)
    faulthandler.register(STACK_SIGNAL, dump_file)
    watcher = Watcher(channel)
    atexit.register(watcher.stop)
    sys.excepthook = hook = _QuietHook()

    def attach() -> None:
        from oarlock._torch_compat.launch import bind_near_gpu, connect_stores_within
        from oarlock.launch.rank.native import NativeProbe
        from oarlock.transport import use_shared_memory

        if numa_binding:
            bind_near_gpu(gpu, numa_binding)
        use_shared_memory()
        connect_stores_within(without_dns)
        watcher.probe = NativeProbe(rank, world_size)

    def tell(error: BaseException | None) -> int:
        ending = describe_ending(error)
        # `init_process_group` leaves no other trace once its group is destroyed.
        ending.may_have_joined = sys.excepthook is not hook
        watcher.tell_ending(ending)
        return ending.code

    try:
        after_torch_import(attach)
        pickle.loads(target)(*files)
    except SystemExit as stop:
        tell(stop)
        raise
    except BaseException as error:
        code = tell(error)
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        hook.reported = error
        sys.excepthook(type(error), error, error.__traceback__)
        raise SystemExit(code) from None
    tell(None)


class _QuietHook:
    """Leaves the rank's last exception to the launcher's report. The script's own hooks still run."""

    def __init__(self) -> None:
        self.reported: BaseException | None = None
        self._pid = os.getpid()

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if error is not self.reported or os.getpid() != self._pid:
            sys.__excepthook__(kind, error, trace)
