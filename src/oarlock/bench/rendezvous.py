"""Rendezvous and failure notice among simulated launchers on this host.

Each has the real protocol and its own connection to a real store, but starts no ranks.
"""

import argparse
import json
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, astuple, dataclass, replace

from oarlock.config import ParallelConfig
from oarlock.errors import ConfigError, OarlockError
from oarlock.launch.forkserver.client import ForkServer
from oarlock.launch.job import Job
from oarlock.launch.loop import Loop
from oarlock.launch.node import Node
from oarlock.launch.output.sink import Sink
from oarlock.launch.protocol import LOOPBACK, Command, Ready, Rendezvous, Start, Stop, Update
from oarlock.launch.rendezvous import RendezvousClient
from oarlock.monitor.activity import Wait
from oarlock.monitor.detector import StackRequest
from oarlock.monitor.state import Ending, Frame, RankState

RANKS_A_NODE = 8
_TIME_LIMIT = 300
_STACK = [Frame("/home/user/train.py", 100, "main", "loss.backward()", "user")] * 10


class SimulatedLauncher(RendezvousClient):
    """Its ranks wait in a collective, but for one that has been told to fail."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, self._hear, lambda: (None, node.rendezvous.port))
        self.heard: list[Command] = []
        self.messages = self.bytes = 0
        self._states: list[RankState] = []

    def latest(self, kind: type) -> list[Command]:
        return [message for message in self.heard if isinstance(message, kind)]

    def fail(self) -> None:
        ending = Ending(1, time.time(), _STACK, "ValueError: simulated", "Traceback\nValueError: simulated")
        self._states[0] = RankState(self._states[0].rank, self._states[0].host, ending=ending)
        self.send(Update(self._states[:1]))

    def _on_mail(self, text: str) -> None:
        self.messages += 1
        self.bytes += len(text)
        super()._on_mail(text)

    def _hear(self, message: Command) -> None:
        self.heard.append(message)
        if isinstance(message, Start):
            assignment = message.assignment
            world = tuple(range(assignment.world_size))
            wait = Wait("0", world, "barrier()", world, False, 0.1, 1, 0, exact=False, sequence=1)
            ranks = world[assignment.first_rank :][: self._node.job.nproc]
            self._states = [
                RankState(rank, socket.gethostname(), waits=[wait], stack=_STACK) for rank in ranks
            ]
        elif isinstance(message, StackRequest):
            self.send(Update(self._states, message.number))


class Simulation:
    def __init__(self, server: ForkServer, stack: ExitStack) -> None:
        self._server, self._stack = server, stack
        self.loop = Loop()
        self.launchers: list[SimulatedLauncher] = []

    def add(
        self, rendezvous: Rendezvous, job: Job, config: ParallelConfig | None = None
    ) -> SimulatedLauncher:
        node = Node(self._server, job, Sink(), config or ParallelConfig(), rendezvous, self.loop)
        launcher = SimulatedLauncher(node)
        self._stack.enter_context(closing(launcher))
        launcher.connect()
        self.launchers.append(launcher)
        return launcher

    def until(
        self, is_done: Callable[[SimulatedLauncher], object], among: Sequence[SimulatedLauncher] = ()
    ) -> float:
        """The seconds until this holds for all the launchers."""
        began = time.perf_counter()
        if not self.loop.run_until(lambda: all(map(is_done, among or self.launchers)), _TIME_LIMIT):
            raise OarlockError(f"the simulated launchers made no progress in {_TIME_LIMIT} s")
        return time.perf_counter() - began


@contextmanager
def simulation(server: ForkServer) -> Iterator[Simulation]:
    with ExitStack() as stack:
        yield Simulation(server, stack)


def free_port() -> int:
    """All nodes have to know the port before one of them binds it."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Figures:
    nodes: int
    first_rendezvous_ms: float
    """Includes forking each launcher's store client, all on this one host."""
    failure_notice_ms: float
    next_rendezvous_ms: float
    messages: float
    """From a failure to the next start."""
    kilobytes: float


def measure(server: ForkServer, nodes: int, repeats: int) -> Figures:
    rendezvous = Rendezvous(LOOPBACK, free_port(), nodes, nodes, 0, keep_alive_max_attempt=_TIME_LIMIT)
    job = Job(lambda _: [], RANKS_A_NODE, max_restarts=repeats)
    with simulation(server) as cluster:
        began = time.perf_counter()
        for node_rank in range(nodes):
            cluster.add(replace(rendezvous, node_rank=node_rank), job)
        cluster.until(lambda launcher: launcher.latest(Start))
        first = time.perf_counter() - began
        rounds = [_fail_and_restart(cluster) for _ in range(repeats)]
    return Figures(nodes, first * 1000, *map(statistics.median, zip(*rounds, strict=True)))


def _fail_and_restart(cluster: Simulation) -> tuple[float, float, int, float]:
    launchers = cluster.launchers
    for launcher in launchers:
        launcher.heard.clear()
        launcher.messages = launcher.bytes = 0
    launchers[-1].fail()
    notice = cluster.until(lambda launcher: launcher.latest(Stop))
    for launcher in launchers:
        launcher.send(Ready())
    again = cluster.until(lambda launcher: launcher.latest(Start))
    messages, size = sum(each.messages for each in launchers), sum(each.bytes for each in launchers)
    return notice * 1000, again * 1000, messages, size / 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=int, nargs="+", default=[4, 16, 64], help="(default: 4 16 64)")
    parser.add_argument("--repeats", type=int, default=5, help="failures to time (default: 5)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace) -> None:
    if min(args.nodes) < 2 or args.repeats < 1:
        raise ConfigError("give --nodes 2 or more, and --repeats 1 or more")
    with closing(ForkServer(("torch", "oarlock.launch.mailbox"))) as server:
        measure(server, 2, 1)  # Waits out the server's imports.
        rows = [measure(server, nodes, args.repeats) for nodes in args.nodes]
    if args.json:
        print(json.dumps([asdict(row) for row in rows], indent=2))
        return
    from rich.console import Console
    from rich.table import Table

    headings = (
        "nodes",
        "first rendezvous, ms",
        "failure notice, ms",
        "next rendezvous, ms",
        "messages",
        "kB",
    )
    table = Table(*headings, title=f"Simulated launchers, {RANKS_A_NODE} ranks each")
    for row in rows:
        table.add_row(*(f"{value:,.0f}" for value in astuple(row)))
    Console().print(table)
