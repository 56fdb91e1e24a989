"""Any process of a job may be stopped or starved for a while, and the outcome must stay the same."""

import os
import signal
import socket
import weakref
from contextlib import closing
from functools import partial

from oarlock.launch.forkserver.child import ProcessSpec
from oarlock.launch.forkserver.client import ForkedProcess
from oarlock.launch.loop import Loop

START = """
        from subprocess import Popen
        dist.init_process_group()
        dist.barrier()
"""


def test_a_wait_counts_again_once_its_stopped_rank_is_continued(job):
    source = """
        if rank == 0:
            Popen("sleep 1.2; kill -STOP $PPID; sleep 2; kill -CONT $PPID", shell=True)
            dist.barrier()
        time.sleep(600)
    """
    job(START + source, wait=2, total=15).failed("timeout", [1], "kept other ranks waiting")


def test_the_victim_is_not_blamed_while_the_culprits_exit_status_is_late(job, server, monkeypatch):
    monkeypatch.setattr(server, "resume", lambda: None)
    source = """
        if rank == 1:
            os.kill(os.getppid(), signal.SIGSTOP)
            Popen(f"sleep 2.5; kill -CONT {os.getppid()}", shell=True)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    """
    job(START + source).failed("signal", [1], "SIGKILL")


def test_a_process_that_was_called_off_before_its_fork_never_runs(server):
    ours, theirs = socket.socketpair()
    spec = ProcessSpec(server.env, "/", program=["echo", "ran"])
    with closing(ours):
        os.kill(server.pid, signal.SIGSTOP)
        try:
            with theirs:
                ForkedProcess(server, Loop(), spec, [theirs.fileno()] * 3).close()
        finally:
            os.kill(server.pid, signal.SIGCONT)
        ours.settimeout(60)
        assert ours.recv(16) == b""


def test_a_timer_that_is_set_again_rings_once():
    loop, rung = Loop(), []
    ring = partial(rung.append, True)
    for _ in range(1000):
        loop.after(1e9, ring)
    loop.after(0, ring)
    loop.after(0, rung.clear)
    loop.cancel(rung.clear)
    loop.run_once(0)
    gone = weakref.ref(ring)
    del ring
    assert (rung, gone()) == ([True], None)
