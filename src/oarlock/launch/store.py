"""The ranks' c10d store. The launcher binds the port, so it is never free to be taken; a fork serves it."""

import os
import pickle
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from oarlock.errors import ConfigError
from oarlock.launch.loop import Loop
from oarlock.launch.process.child import Request
from oarlock.launch.process.client import ForkServer, Process
from oarlock.launch.process.server import JOB_SIGNALS
from oarlock.system.dns import without_dns

if TYPE_CHECKING:
    from torch.distributed import TCPStore

LOOPBACK = "127.0.0.1"


def listen(address: str, port: int) -> socket.socket:
    """Port 0 means any free port. "::" takes IPv4 too."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    is_dual = address == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((address, port), family=family, dualstack_ipv6=is_dual, backlog=4096)


def listen_or_refuse(address: str, port: int, flag: str) -> socket.socket:
    try:
        return listen(address, port)
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise ConfigError(f"cannot listen on port {port} ({reason}); give {flag} another port") from None


def loopback_only(env: dict[str, str]) -> dict[str, str]:
    """Keeps Gloo and NCCL from looking up the host's name, and from listening where others can connect."""
    interface = "lo" if sys.platform == "linux" else "lo0"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface} | env


def start_helper(server: ForkServer, loop: Loop, entry: object, fds: list[int]) -> Process:
    """A fork that works for the launcher. It has no output: c10d warns of every connection that ends."""
    with open(os.devnull, "r+b") as null:
        request = Request(server.env, "/", pickle.dumps(entry))
        return Process(server, loop, request, [null.fileno()] * 3 + fds)


@contextmanager
def serving_store(server: ForkServer, loop: Loop, listener: socket.socket) -> Iterator[None]:
    """An empty store on the listener, for as long as the context lasts."""
    process = start_helper(server, loop, _serve, [listener.fileno()])
    try:
        yield
    finally:
        process.close()


def ignore_job_signals() -> None:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def host_store(listener: int) -> "TCPStore":
    from torch.distributed import TCPStore

    with socket.socket(fileno=os.dup(listener)) as bound:
        address, port = bound.getsockname()[:2]
    address = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(address, address)
    with without_dns(address):
        return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)


def _serve(listener: int) -> None:
    ignore_job_signals()
    store = host_store(listener)  # noqa: F841
    while True:
        signal.pause()
