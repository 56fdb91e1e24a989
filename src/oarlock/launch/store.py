"""Serving a c10d store. The launcher binds the port, so it is never free to be taken; a fork serves it."""

import os
import signal
import socket
from typing import TYPE_CHECKING

from oarlock.errors import ConfigError
from oarlock.launch.forkserver.server import JOB_SIGNALS
from oarlock.launch.protocol import LOOPBACK
from oarlock.system.dns import without_dns

if TYPE_CHECKING:
    from torch.distributed import TCPStore


def listen(address: str, port: int, flag: str) -> socket.socket:
    """Port 0 means any free port. "::" takes IPv4 too. `flag` is what sets the port."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    is_dual = address == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server((address, port), family=family, dualstack_ipv6=is_dual, backlog=4096)
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise ConfigError(f"cannot listen on port {port} ({reason}); give {flag} another port") from None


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


def serve_until_killed(listener: int) -> None:
    ignore_job_signals()
    store = host_store(listener)  # noqa: F841
    while True:
        signal.pause()
