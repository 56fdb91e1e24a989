"""Two launchers on loopback, with real ranks."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from support.launching import write

from oarlock.bench.rendezvous import free_port
from oarlock.config import ParallelConfig
from oarlock.launch.agent import Agent
from oarlock.launch.job import Job
from oarlock.launch.loop import Loop, StopSignals
from oarlock.launch.node import Node
from oarlock.launch.output import logs
from oarlock.launch.output.console import Console
from oarlock.launch.protocol import Rendezvous

BUSY = """
    import os, time, torch.distributed as dist
    dist.init_process_group()
    dist.barrier()
    print("size", dist.get_world_size())
    while not os.path.exists("finish"):
        time.sleep(0.02)
"""


@pytest.fixture
def node(launch_warm):
    port = free_port()

    def start(kind, node_rank, *args, nnodes=2, conf=""):
        if kind == "static":
            flags = ["--node-rank", node_rank, "--master-port", port, f"--rdzv-conf={conf}"]
        else:
            flags = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}"]
            flags += ["--rdzv-conf", f"is_host={node_rank == 0},{conf}"]
        return launch_warm("--nnodes", nnodes, *flags, *args)

    start.port = port
    return start


@pytest.mark.parametrize("kind", ["static", "c10d"])
def test_every_restart_recovers_and_every_launcher_names_the_last_culprit(node, tmp_path, kind):
    source = """
        import os, time, torch, torch.distributed as dist
        names = "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE MASTER_PORT"
        dist.init_process_group()
        total = torch.ones(1)
        dist.all_reduce(total)
        print("sum", total.item(), *map(os.getenv, names.split()))
        dist.barrier()
        if dist.get_rank() == int(os.environ["TORCHELASTIC_RESTART_COUNT"]) % 3:
            raise ValueError("bad batch")
        time.sleep(600)
    """
    script = write(tmp_path / "train.py", source)
    runs = [node(kind, index, "-n", index + 1, "--max-restarts", 5, script) for index in (0, 1)]
    for run in runs:
        assert (run.ends(1).report["kind"], run.report["culprits"]) == ("exception", [2])
        assert run.report["message"].startswith("rank 2 on ")
        assert run.stderr.count("raised ValueError: bad batch") == 6
    assert runs[0].stdout.count("sum 3.0 0 0 0 3 1 2") == runs[1].stdout.count("sum 3.0 2 1 1 3 2 2") == 6
    assert (f" {node.port}\n" in runs[1].stdout) == (kind == "static")


def test_a_stall_and_a_mismatch_cross_nodes(node, tmp_path):
    source = """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group()
        while dist.get_rank() == 1 and not os.path.exists("go"):
            time.sleep(0.02)  # late
        dist.barrier()
        dist.all_reduce(torch.ones(4 + dist.get_rank()))
    """
    script = write(tmp_path / "train.py", source)
    runs = [node("static", index, "--stall-after", 0.5, script) for index in (0, 1)]
    for run in runs:
        run.sees("waiting for rank 1 in barrier()").sees("train.py")
    (tmp_path / "go").touch()
    for run in runs:
        assert run.ends(1).report["kind"] == "mismatch"
        assert "5 x float32" in run.report["message"]


@pytest.mark.parametrize(
    ("lost", "number", "kind", "phrase"),
    [(0, signal.SIGKILL, "signal", "was killed"), (1, signal.SIGSTOP, "timeout", "no heartbeat")],
    ids=["killed", "frozen"],
)
def test_a_lost_launcher_is_reported_as_that(node, tmp_path, lost, number, kind, phrase):
    script = write(tmp_path / "train.py", BUSY)
    conf = "keep_alive_interval=0.25,keep_alive_max_attempt=12"
    runs = [node("static", index, script, conf=conf) for index in (0, 1)]
    for run in runs:
        run.sees("size 2")
    runs[lost].process.send_signal(number)
    report = runs[1 - lost].ends(1).report
    assert (report["kind"], report["culprits"]) == (kind, [lost])
    assert f"the launcher of node {lost}" in report["message"]
    assert phrase in report["message"]


def test_an_elastic_job_grows_and_shrinks(node, tmp_path):
    script = write(tmp_path / "train.py", BUSY)
    first = node("c10d", 0, script, nnodes="1:2", conf="last_call_timeout=0").sees("size 1")
    second = node("c10d", 1, script, nnodes="1:2").sees("size 2")
    first.sees("size 2")
    second.process.kill()
    first.sees("was killed").sees("size 1", 2)
    (tmp_path / "finish").touch()
    first.ends()


def test_a_launcher_says_whom_it_waits_for_and_where(node, launch_warm):
    conf = "--rdzv-conf=join_timeout=2"
    run = launch_warm(
        "--nnodes", 2, "--node-rank", 1, "--master-port", node.port, conf, "--no-python", "true"
    ).ends(1)
    assert run.report["kind"] == "timeout"
    assert f"at 127.0.0.1:{node.port} for node 0" in run.report["message"]


def test_a_node_that_loses_its_fork_server_stays_in_the_job(node):
    script = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || { [ $RANK = $0 ] && kill -9 $PPID; exec sleep 600; }"
    for victim in (0, 1):
        flags = ["--max-restarts", 1, "--no-python", "sh", "-c", script, victim]
        for run in [node("static", index, *flags) for index in (0, 1)]:
            assert "the fork server died" in run.ends().stderr


def test_a_log_write_that_hangs_holds_up_no_heartbeat(server, tmp_path, monkeypatch):
    """The disk is the one thing that is faked."""
    monkeypatch.setattr(logs, "write_all", lambda _, data: data and time.sleep(2))
    rendezvous = Rendezvous(
        "127.0.0.1", free_port(), 2, 2, keep_alive_interval=0.1, keep_alive_max_attempt=15
    )
    job = Job(lambda _: ["sh", "-c", "echo logged; sleep 2"], 1)

    def run(node_rank):
        loop, signals = Loop(), StopSignals()
        options = logs.LogOptions(str(tmp_path), logs.Selection(node_rank))
        with closing(Console(loop, job, options, signals)) as console:
            place = replace(rendezvous, node_rank=node_rank)
            return Agent(Node(server, job, console, ParallelConfig(), place, loop, signals)).run()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, (0, 1))) == [None, None]
