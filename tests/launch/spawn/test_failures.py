import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import psutil
import pytest
import torch
import torch.distributed as dist

import oarlock
from oarlock import JobFailed


class Picky(Exception):
    """Plain pickle cannot rebuild it."""

    def __init__(self, *, step):
        super().__init__(f"bad step {step}")
        self.step, self.lock = step, threading.Lock()


def failure_of(fn, *args, **options):
    with pytest.raises(JobFailed) as caught:
        oarlock.spawn(fn, 2, *args, **options)
    return caught.value


def sleep_for_good(world, folder):
    (folder / str(os.getpid())).touch()
    time.sleep(600)


def ranks_in(folder, count=2):
    deadline = time.monotonic() + 100
    while len(pids := [int(path.name) for path in folder.iterdir()]) < count and time.monotonic() < deadline:
        time.sleep(0.02)
    assert len(pids) == count
    return pids


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_cause_is_the_culprits_exception_with_its_traceback():
    def load_batch():
        try:
            {}["labels"]
        except KeyError as error:
            raise ValueError("bad batch") from error

    failure = failure_of(lambda world: load_batch() if world.rank == 1 else dist.barrier())
    assert (failure.kind, failure.culprits) == ("exception", [1])
    assert "rank 1" in str(failure) and "ValueError: bad batch" in str(failure)
    cause = failure.__cause__
    assert (type(cause), cause.args, type(cause.__cause__)) == (ValueError, ("bad batch",), KeyError)
    last = traceback.extract_tb(cause.__traceback__)[-1]
    assert (last.name, last.line) == ("load_batch", 'raise ValueError("bad batch") from error')


def test_an_exception_that_does_not_pickle_keeps_its_class():
    def fail(world):
        raise Picky(step=3)

    cause = failure_of(fail).__cause__
    assert (type(cause), str(cause), cause.step) == (Picky, "bad step 3", 3)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal"),
        (lambda: sys.exit(3), "exit"),
        (lambda: sys.exit(0), "exit"),
        (lambda: os._exit(0), "exit"),
    ],
)
def test_a_rank_that_ends_without_a_result(fault, kind):
    failure = failure_of(lambda world: world.rank == 1 and fault())
    assert (failure.kind, failure.culprits) == (kind, [1])


@pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
def test_a_mismatch_gets_the_launchers_report():
    failure = failure_of(lambda world: dist.all_reduce(torch.ones(4 + world.rank)))
    assert failure.kind == "mismatch"


def test_after_a_timeout_every_rank_is_gone(tmp_path):
    assert failure_of(sleep_for_good, tmp_path, timeout=1).kind == "timeout"
    assert not any(is_running(int(path.name)) for path in tmp_path.iterdir())


def test_after_ctrl_c_every_rank_is_gone_and_the_next_call_works(tmp_path):
    def press():
        ranks_in(tmp_path)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=press).start()
        with pytest.raises(KeyboardInterrupt):
            oarlock.spawn(sleep_for_good, 2, tmp_path)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not any(map(is_running, ranks_in(tmp_path)))
    assert oarlock.spawn(lambda world: world.rank, 2) == [0, 1]


@pytest.mark.heavy
def test_a_dead_server_is_replaced_and_the_new_one_dies_with_the_caller(tmp_path):
    program = f"""
import oarlock, os, pathlib, psutil, sys, time
def sleep(world):
    pathlib.Path({str(tmp_path)!r}, str(os.getpid())).touch()
    pathlib.Path({str(tmp_path)!r}, str(os.getppid())).touch()
    time.sleep(600)
os.environ["OARLOCK_PRELOAD"] = "wave"
server = psutil.Process(*oarlock.spawn(lambda world: sys.modules["wave"] and os.getppid(), 1))
server.kill()
os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
oarlock.spawn(sleep, 2)
"""
    with subprocess.Popen([sys.executable, "-c", program]) as caller:
        try:
            pids = ranks_in(tmp_path, count=3)
        finally:
            caller.kill()
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(is_running, pids))
