"""The heartbeat thread reads the stacks of threads that are running, and must do them no harm."""

import gc
import os
import sys

import pytest

from oarlock.monitor.inspect import gc_paused


def test_a_collection_that_lets_go_of_the_gil_does_not_crash_a_watched_rank(job):
    job(
        """
        import gc
        from oarlock.launch.rank import heartbeat
        heartbeat.INTERVAL = 0.001
        gc.set_threshold(10)
        main = threading.get_ident()
        gc.callbacks.append(lambda *_: threading.get_ident() == main or time.sleep(0.001))

        def descend(depth):
            descend(depth - 1) if depth else time.sleep(0.001)

        # Deep stacks take memory of their own, which Python unmaps as they unwind.
        for turn in range(600):
            descend(turn)
            time.sleep(0.001)
        """
    ).succeeded()


# The dump crashes a running rank now and then. These ranks die of it every time.
FRAGILE = """
        from oarlock.launch.rank import heartbeat
        signal.signal(heartbeat.STACK_SIGNAL, signal.SIG_DFL)
        dist.init_process_group()
"""


def test_a_rank_that_is_only_slow_is_not_hurried_by_a_dump(job):
    source = """
        if rank == 1:
            usual = heartbeat.ThreadInspector.stack
            heartbeat.ThreadInspector.stack = lambda *args: time.sleep(1.5) or usual(*args)
            time.sleep(600)  # the fault
        dist.barrier()
    """
    job(FRAGILE + source, wait=2).failed("timeout", [1], "# the fault")


def test_a_check_for_a_deadlock_asks_a_silent_rank_for_no_dump(job):
    source = """
        dist.barrier()
        sum(range(10**12)) if rank == 2 else dist.recv(torch.ones(1), 1 - rank)
    """
    job(FRAGILE + source, 3).failed("deadlock", [0, 1])


@pytest.fixture
def thresholds():
    before = gc.get_threshold()
    yield before
    gc.set_threshold(*before)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="only Python 3.11 needs the pause")
def test_the_pause_outlasts_neither_a_fork_nor_the_scripts_own_setting(thresholds):
    with gc_paused():
        saved = gc.get_threshold()
        assert saved[0] > 10**9
        if not (child := os.fork()):
            os._exit(gc.get_threshold() != thresholds)
    assert os.waitpid(child, 0)[1] == 0
    assert gc.get_threshold() == thresholds
    gc.set_threshold(*saved)
    with gc_paused():
        pass
    assert gc.get_threshold() == thresholds
    with gc_paused():
        gc.set_threshold(123)
    assert gc.get_threshold()[0] == 123
