"""Asks Slurm how to reach a node."""

import re
import socket
import subprocess
from contextlib import suppress


def node_address(name: str) -> str:
    """A node's Slurm name need not be a host name; then only Slurm knows its address."""
    with suppress(OSError):
        socket.getaddrinfo(name, None)
        return name
    with suppress(OSError, subprocess.TimeoutExpired):
        node = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True, timeout=30)
        if address := re.search(r"\bNodeAddr=(\S+)", node.stdout):
            return address[1]
    return name
