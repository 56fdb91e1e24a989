"""Keeps Gloo from advertising loopback to other hosts, when no launcher has seen to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from socket import gethostname

import torch.distributed as dist

from oarlock.config import Runtime, slurm
from oarlock.config.meeting import TcpMeeting
from oarlock.system import network


@contextmanager
def reachable_interface(store: dist.Store, runtime: Runtime) -> Iterator[None]:
    """Sets GLOO_SOCKET_IFNAME if need be. The body has to wait for every rank.

    Gloo advertises what the host's name resolves to, and on Debian that is 127.0.1.1. The better choice is
    the interface that leads to rank 0's host, or on that host itself, to one of the others.
    """
    meeting = runtime.meeting
    if not isinstance(meeting, TcpMeeting) or runtime.local_world_size == runtime.world_size:
        yield
        return
    ours = _routable_towards(slurm.node_address(meeting.host) if runtime.scheduler else meeting.host)
    if ours:
        store.set("routable", ours)
    yield
    if (
        "GLOO_SOCKET_IFNAME" in os.environ
        or not store.check(["routable"])
        or _routable_towards(gethostname())
    ):
        return
    ours = ours or _routable_towards(store.get("routable").decode())
    if ours and (interface := network.interface_of(ours)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _routable_towards(host: str) -> str | None:
    address = network.address_towards(host)
    return None if address is None or network.is_loopback(address) else address
